"""The ``dmlx compile`` command."""

from dmlx.cli.options import plain_errors


def compile_kernels() -> None:
    """Compile the kernels now, for this processor, so that no run waits for them. It takes a few minutes."""
    with plain_errors():
        from dmlx import jit
        from dmlx.cli import terminal
        from dmlx.pipeline.warmup import compile_all_kernels

        jit.compile_listeners.append(lambda name: terminal.note(f"Compiling {name.lstrip('_')}"))
        compile_all_kernels()
        for folder, cause in jit.cache_failures.items():
            terminal.show_warning(f"Some kernels were not saved in {folder}, so runs will compile them again: {cause}")
        terminal.say("The kernels are compiled.")
