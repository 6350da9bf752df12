apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: pinned-images}
spec:
  source: {library: pinned-images}
