apiVersion: witgate.dev/v1alpha1
kind: ClusterWasmPolicy
metadata: {name: pinned}
spec:
  source: {module: pinned-images}
  parameters: {registries: [registry.example.com, "registry.example.com:5000"]}
  match: {kinds: [{apiGroups: [""], kinds: [Pod]}]}
---
apiVersion: witgate.dev/v1alpha1
kind: PolicyWaiver
metadata: {name: grace}
spec: {policies: [{name: pinned}], namespaces: [excluded], expires: "2999-01-01T00:00:00Z"}
---
# No chart states this field, and the API server always does.
apiVersion: witgate.dev/v1alpha1
kind: ClusterWasmPolicy
metadata: {name: cached}
spec:
  match: {kinds: [{apiGroups: [""], kinds: [Pod]}], namespaces: [plain]}
  source:
    cel:
      validations:
        - {expression: "object.spec.containers[0].imagePullPolicy == 'IfNotPresent'", message: it pulls every time}
---
apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: owner, namespace: team}
spec:
  source: {module: default-labels}
  parameters: {labels: {owner: team}}
  match: {kinds: [{apiGroups: [""], kinds: [Pod]}]}
---
apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: settings, namespace: team}
spec:
  serviceAccountName: reader
  match: {kinds: [{apiGroups: [""], kinds: [Pod]}]}
  source:
    rego: |
      package settings
      violation contains {"msg": sprintf("there is no ConfigMap %v", [name])} if {
        name := input.review.object.spec.containers[_].envFrom[_].configMapRef.name
        not witgate.get({"apiVersion": "v1", "kind": "ConfigMap", "name": name})
      }
---
# This cluster adds Secrets to the kinds that tenants may judge.
apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: sealed, namespace: team}
spec:
  match: {kinds: [{apiGroups: [""], kinds: [Secret]}], name: web}
  source: {cel: {validations: [{expression: "object.type != 'Opaque'", message: seal the Secret}]}}
---
apiVersion: templates.gatekeeper.sh/v1
kind: ConstraintTemplate
metadata: {name: owned}
spec:
  crd: {spec: {names: {kind: Owned}}}
  targets:
    - target: admission.k8s.gatekeeper.sh
      rego: |
        package owned
        violation[{"msg": sprintf("%v needs an owner", [input.review.operation])}] {
          not input.review.object.metadata.labels.owner
        }
---
apiVersion: constraints.gatekeeper.sh/v1beta1
kind: Owned
metadata: {name: owned}
spec:
  enforcementAction: scoped
  scopedEnforcementActions: [{action: deny, enforcementPoints: [{name: validation.gatekeeper.sh}]}]
  match: {kinds: [{apiGroups: [""], kinds: [Pod]}], namespaceSelector: {matchLabels: {tier: prod}}}
---
apiVersion: mutations.gatekeeper.sh/v1
kind: AssignMetadata
metadata: {name: owner}
spec:
  match: {namespaces: [mutated]}
  location: metadata.labels.owner
  parameters: {assign: {value: platform}}
---
apiVersion: config.gatekeeper.sh/v1alpha1
kind: Config
metadata: {name: config, namespace: witgate-system}
spec:
  match: [{excludedNamespaces: [excluded], processes: ["*"]}]
  sync:
    syncOnly: [{group: networking.k8s.io, version: v1, kind: Ingress}, {version: v1, kind: Secret}]
---
apiVersion: templates.gatekeeper.sh/v1
kind: ConstraintTemplate
metadata: {name: uniquehost}
spec:
  crd: {spec: {names: {kind: UniqueHost}}}
  targets:
    - target: admission.k8s.gatekeeper.sh
      rego: |
        package uniquehost
        violation[{"msg": sprintf("%v has that host", [namespace])}] {
          other := data.inventory.namespace[namespace]["networking.k8s.io/v1"].Ingress[_]
          other.spec.rules[_].host == input.review.object.spec.rules[_].host
        }
---
apiVersion: constraints.gatekeeper.sh/v1beta1
kind: UniqueHost
metadata: {name: unique}
spec:
  match: {kinds: [{apiGroups: [networking.k8s.io], kinds: [Ingress]}]}
