"""Recognises other libraries' classes by name, so that none of those libraries is imported."""


def foreign_classes(value: object, package: str) -> dict[str, type]:
    """Return the classes of `package` that `value` is an instance of, by their names.

    `package` is a dotted name, such as "peft" or "torchao.optim", and includes all below it.
    """
    prefix = f"{package}."
    return {
        cls.__name__: cls
        for cls in type(value).__mro__
        if cls.__module__.startswith(prefix) or cls.__module__ == package
    }


def te_class_names(value: object) -> set[str]:
    """Return the names of Transformer Engine's classes that `value` is an instance of."""
    return set(foreign_classes(value, "transformer_engine"))
