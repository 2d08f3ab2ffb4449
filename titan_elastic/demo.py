"""As `experimental.custom_import`, adds the demo's model `demo_llama` and data `python_help`."""

from titan_elastic.adapters.titan_0_2.demo import register as _register

_register()
