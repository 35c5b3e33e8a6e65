# For the chart nvidia/gpu-operator at v25.10.1, in the namespace gpu-operator.
driver: {version: "580.105.08"}
# `mixed` gives each MIG profile a resource of its own, which is what a pool's migProfile asks for.
mig: {strategy: mixed}
# Its label nvidia.com/gpu.product is what a pool's gpuModel is matched against.
gfd: {enabled: true}
dcgmExporter:
  enabled: true
  version: 4.4.2-4.7.0-distroless
  # The stock list leaves out the count of uncorrectable errors.
  config:
    name: forebay-dcgm-metrics
    create: true
    data: |-
      DCGM_FI_DEV_GPU_UTIL, gauge, Percent of the time in use.
      DCGM_FI_PROF_GR_ENGINE_ACTIVE, gauge, The same from 0 to 1 and for MIG instances too.
      DCGM_FI_DEV_FB_USED, gauge, MiB of memory in use.
      DCGM_FI_DEV_FB_FREE, gauge, MiB of memory free.
      DCGM_FI_DEV_GPU_TEMP, gauge, Degrees Celsius.
      DCGM_FI_DEV_XID_ERRORS, gauge, The last XID.
      DCGM_FI_DEV_ECC_DBE_VOL_TOTAL, counter, Uncorrectable memory errors since the driver loaded.
      DCGM_FI_DEV_ROW_REMAP_FAILURE, gauge, 1 if a bad row of memory could not be replaced.
