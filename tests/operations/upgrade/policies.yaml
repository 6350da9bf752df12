# As 0.1.0 stored them: one whose update is broken, and one with a slip that is now refused.
apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata:
  name: last-good
  namespace: default
spec:
  action: deny
  match:
    kinds:
    - apiGroups:
      - ''
      kinds:
      - ConfigMap
    operations:
    - CREATE
  source:
    module: missing
status:
  active:
    digest: sha256:20ef328633bdab4d590971401410ce5e942aca322d878feb53117f7804c6dcd7
    generation: 1
    kinds:
    - apiGroups:
      - ''
      kinds:
      - ConfigMap
    spec: '{"source":{"rego":"package bad\nviolation contains {\"msg\": \"refused by last-good\"} if input.review.object.metadata.labels[\"last-good\"]\n"},"match":{"kinds":[{"apiGroups":[""],"kinds":["ConfigMap"]}],"operations":["CREATE"]},"action":"deny"}'
  conditions:
  - lastTransitionTime: '2027-01-02T09:18:20Z'
    message: there is no WasmModule "missing"; upload it with `witgate push`. The last good revision, sha256:20ef328633bdab4d590971401410ce5e942aca322d878feb53117f7804c6dcd7,
      stays in force.
    observedGeneration: 2
    reason: ModuleNotFound
    status: 'False'
    type: Ready
---
apiVersion: witgate.dev/v1alpha1
kind: ClusterWasmPolicy
metadata:
  name: slip
  finalizers:
  - example.com/hold
spec:
  action: deny
  match:
    kinds:
    - apiGroups:
      - ''
      - apps/v1
      kinds:
      - ConfigMap
  source:
    cel:
      validations:
      - expression: '!(''slip'' in object.metadata.?labels.orValue({}))'
        message: refused by slip
status:
  active:
    digest: sha256:9fd2e88e3f26fb278c9f6f96e1757c629100de234a11169ffd39bfd3992bcc3e
    generation: 1
    kinds:
    - apiGroups:
      - ''
      - apps/v1
      kinds:
      - ConfigMap
    spec: '{"source":{"cel":{"validations":[{"expression":"!(''slip'' in object.metadata.?labels.orValue({}))","message":"refused
      by slip"}]}},"match":{"kinds":[{"apiGroups":["","apps/v1"],"kinds":["ConfigMap"]}]},"action":"deny"}'
  conditions:
  - lastTransitionTime: '2027-01-02T09:17:01Z'
    message: sha256:9fd2e88e3f26fb278c9f6f96e1757c629100de234a11169ffd39bfd3992bcc3e is in force
    observedGeneration: 1
    reason: InForce
    status: 'True'
    type: Ready
