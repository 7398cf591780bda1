import pytest

import pullback as pb


@pytest.fixture(params=["lazy", "eager", "compiled inside", "compiled outside"])
def gradient(request):
    """`pb.gradient`, in each way that it can run."""
    if request.param == "eager":
        with pb.eager():
            yield pb.gradient
    elif request.param == "compiled inside":
        yield lambda function, *arguments: pb.gradient(pb.compile(function), *arguments)
    else:
        yield pb.gradient if request.param == "lazy" else pb.compile(pb.gradient)
