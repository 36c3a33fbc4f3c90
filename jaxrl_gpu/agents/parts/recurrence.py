from jaxrl_gpu.agents.parts.on_policy import Batch as Batch
