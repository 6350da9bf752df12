apiVersion: test.gatekeeper.sh/v1alpha1
kind: Suite
tests:
  - name: budget
    module: .
    parameters: {maxUnavailable: 2}
    cases:
      - name: covers the Deployment's Pods
        object: example.yaml
        assertions:
          - rendered: 1
            containing:
              kind: PodDisruptionBudget
              spec: {maxUnavailable: 2, selector: {matchLabels: {app: web}}}
