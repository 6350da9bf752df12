apiVersion: test.gatekeeper.sh/v1alpha1
kind: Suite
tests:
  - name: default tags
    module: .
    cases:
      - name: latest is denied
        object: example.yaml
        assertions: [{violations: 1, message: container web may not use the tag latest}]
      - name: so is no tag
        object:
          apiVersion: v1
          kind: Pod
          metadata: {name: web}
          spec: {containers: [{name: web, image: "registry.example.com:5000/nginx"}]}
        assertions: [{violations: 1, message: the tag latest}]
      - name: a version is allowed
        object: allowed.yaml
        assertions: [{violations: no}]
  - name: other tags
    module: .
    parameters: {forbiddenTags: ["1.27"]}
    cases:
      - name: a listed tag is denied
        object: allowed.yaml
        assertions: [{violations: 1, message: the tag 1.27}]
