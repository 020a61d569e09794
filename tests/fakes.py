"""Fake packages, as files to put on the path."""

FAKE_FUSED = """
import torch
class FusedLayerNorm(torch.nn.LayerNorm):
    calls = 0
    def forward(self, x):
        FusedLayerNorm.calls += 1
        return super().forward(x) {flaw}
"""
FAKE_APEXES = {
    "unrelated": {"apex/__init__.py": "raise TypeError('a web toolkit')", "apex/interfaces.py": ""},
    "python-only": {"apex/__init__.py": "raise ImportError", "apex/normalization/__init__.py": ""},
    "compiled": {
        "apex/__init__.py": "",
        "apex/normalization/__init__.py": "",
        "apex/normalization/fused_layer_norm.py": FAKE_FUSED.format(flaw=""),
        "fused_layer_norm_cuda.py": "",
    },
}
# What Windows gives: a torch built without process groups, and no youtokentome.
BROKEN_MACHINE = FAKE_APEXES["unrelated"] | {
    "youtokentome.py": "raise ImportError('no compiler')",
    "sitecustomize.py": "import torch.distributed\ndel torch.distributed.init_process_group",
}
MISSING_DLL = {"torch/__init__.py": "raise OSError('[WinError 126] Error loading c10.dll')"}
