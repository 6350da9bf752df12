# The API group by which charts know OpenShift.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: securitycontextconstraints.security.openshift.io}
spec:
  group: security.openshift.io
  scope: Cluster
  names: {kind: SecurityContextConstraints, plural: securitycontextconstraints}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
---
# What restricted-v2 asks beyond the restricted Pod Security Standard: no user, or one of the namespace's range.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: restricted-v2}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}]
  validations:
    - expression: >-
        (object.spec.containers.map(it, it.?securityContext.?runAsUser.orValue(1000680000))
          + [object.spec.?securityContext.?runAsUser.orValue(1000680000), object.spec.?securityContext.?fsGroup.orValue(1000680000)])
        .all(id, id >= 1000680000 && id < 1000690000)
      message: unable to validate against any security context constraint
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: restricted-v2}
spec: {policyName: restricted-v2, validationActions: [Deny]}
