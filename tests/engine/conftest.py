from tests.engine.fixtures import load_handler, saved_model

__all__ = ["load_handler", "saved_model"]
