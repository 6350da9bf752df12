# What GKE Autopilot refuses. The API server calls no webhook for a webhook configuration, but it does apply these.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: refused-rules}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [admissionregistration.k8s.io], apiVersions: [v1], resources: [mutatingwebhookconfigurations], operations: [CREATE, UPDATE]}
  validations:
    - expression: >-
        object.webhooks.all(entry, entry.?rules.orValue([]).all(rule, rule.resources.all(resource,
          !(resource.split('/')[0] in ['*', 'nodes', 'persistentvolumes', 'certificatesigningrequests', 'tokenreviews']))))
      message: "GKE Admission Webhook Controller: the following (group,resource) pairs are not allowed in webhook rules: ('*','*')"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: refused-rules}
spec: {policyName: refused-rules, validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: managed-writes}
spec:
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}
    resourceRules:
      - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*"], operations: ["*"], scope: Namespaced}
  validations:
    - expression: >-
        request.userInfo.username != 'admin' && !request.userInfo.username.startsWith('system:serviceaccount:witgate-system:')
      reason: Forbidden
      message: the namespace "kube-system" is managed and the request's verb is denied
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: managed-writes}
spec: {policyName: managed-writes, validationActions: [Deny]}
