apiVersion: test.gatekeeper.sh/v1alpha1
kind: Suite
tests:
- name: namespace-starter
  policy: template.yaml
  cases:
  - name: a tenant's namespace
    object: &tenant {apiVersion: v1, kind: Namespace, metadata: {name: team-a, labels: {tenant: "true"}}}
    assertions:
    - rendered: 3
    - containing:
        kind: ResourceQuota
        metadata: {name: starter, namespace: team-a}
        spec: {hard: {requests.cpu: "8", requests.memory: 16Gi, pods: "100"}}
    - containing: {kind: LimitRange, spec: {limits: [{defaultRequest: {cpu: 100m, memory: 128Mi}}]}}
    - containing: {kind: NetworkPolicy, spec: {policyTypes: [Ingress], ingress: [{from: [{podSelector: {}}]}]}}
  - name: another namespace
    object: {apiVersion: v1, kind: Namespace, metadata: {name: monitoring}}
    assertions: [{rendered: no}]
- name: only admins
  library: namespace-starter
  parameters: {quota: {}, defaultRequests: {}, isolate: false, admins: [platform]}
  cases:
  - name: a binding and nothing else
    object: *tenant
    assertions:
    - rendered: 1
    - containing: {kind: RoleBinding, roleRef: {name: admin}, subjects: [{kind: Group, name: platform}]}
- name: a quota that is no quantity
  library: namespace-starter
  parameters: {quota: {requests.memory: 8GB}}
  invalid: true
