apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: signed-images}
spec:
  source: {library: signed-images}
  parameters:
    publicKeys:
    - |
      -----BEGIN PUBLIC KEY-----
      MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAEzT6SbZeF2Yso5yklsRhMYU3is85h
      RQ2Nc79ZrZdwaYgJG2w2du3IeYLf1XLtZWO6TvvVacjZSh03fpAFag0A+Q==
      -----END PUBLIC KEY-----
