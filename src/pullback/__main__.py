from pullback._cli import main

main()
