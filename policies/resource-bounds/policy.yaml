apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: resource-bounds}
spec:
  source: {library: resource-bounds}
  parameters:
    requests:
      cpu: {min: 10m, max: 2}
      memory: {min: 16Mi}
    limits:
      memory: {max: 4Gi}
    maxLimitRatio: {memory: 4}
    maxPodRequests: {cpu: 4}
