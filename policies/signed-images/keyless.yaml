apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: built-by-ci}
spec:
  source: {library: signed-images}
  parameters:
    images: [registry.example.com]
    excludedImages: [registry.example.com/vendor-*]
    identities:
    - issuer: https://token.actions.githubusercontent.com
      subject: https://github.com/example/app/.github/workflows/release.yaml@refs/tags/*
    attestations: [https://slsa.dev/provenance/v1]
