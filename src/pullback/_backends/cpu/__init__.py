from pullback._backends.reference import prepare as prepare
