"""A platform on which vLLM's model runner takes CPU tensors, and picks its back end as it does on CUDA."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform, PlatformEnum


class CudaLikeCpu(CpuPlatform):
    _enum = PlatformEnum.OOT  # layers then take their PyTorch forms
    update_block_size_for_backend = classmethod(Platform.update_block_size_for_backend.__func__)
    import_kernels = register_triton_kernel_overrides = classmethod(lambda cls: None)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        ):
            raise ValueError(f"{selected_backend} is not valid: {reasons}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = f"{__package__}.cpu_worker.Worker"
        config.scheduler_config.async_scheduling = False
        config.compilation_config.cudagraph_capture_sizes = []
        torch.accelerator.empty_host_cache = lambda: None
