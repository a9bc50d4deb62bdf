"""Imports torch first in a pool's thread, while the main thread and another one are already running."""

import importlib
from concurrent.futures import ThreadPoolExecutor

with ThreadPoolExecutor(1) as importer, ThreadPoolExecutor(1) as older:
    older.submit(int).result()
    torch = importer.submit(importlib.import_module, "torch").result()
    first, second = importer.submit(lambda: [torch.ones(2, device=index) for index in (0, 1)]).result()
    print("older thread:", older.submit(lambda: torch.ones(2).cuda() + second).exception())
    try:
        first + second
    except RuntimeError as error:
        print("main thread:", error)
