from tests.models import conv_net, llama  # noqa: F401
