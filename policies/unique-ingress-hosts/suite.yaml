apiVersion: test.gatekeeper.sh/v1alpha1
kind: Suite
tests:
- name: unique-ingress-hosts
  policy: policy.yaml
  cases:
  - name: free hosts, a rule without one, and a shared certificate
    object: &web
      apiVersion: networking.k8s.io/v1
      kind: Ingress
      metadata: {name: web, namespace: a}
      spec:
        tls: [{hosts: ["*.example.com"]}]
        rules: [{host: web.example.com}, {host: web.example.com}, {host: apps.example.com}, {host: a.b.apps.example.com}, {}]
    inventory: &others
    - *web
    - {<<: *web, metadata: {name: shop, namespace: a}, spec: {rules: [{host: shop.example.com}, {}]}}
    - {<<: *web, metadata: {name: web, namespace: b}, spec: {rules: [{host: blog.example.com}, {host: "*.apps.example.com"}]}}
    assertions: [{violations: no}]
  - name: one that names no namespace does not clash with itself
    object: &unplaced {<<: *web, metadata: {name: web}}
    inventory: [*unplaced]
    assertions: [{violations: no}]
  - name: a host of the same namespace, in another case
    object: &twin {<<: *web, spec: {rules: [{host: Shop.Example.com.}]}}
    inventory: *others
    assertions: [{violations: 1}, {message: '^the host shop.example.com clashes with shop.example.com of the Ingress shop$'}]
  - name: a namesake in another namespace is not named
    object: &blog {<<: *web, spec: {rules: [{host: blog.example.com}]}}
    inventory: *others
    assertions: [{violations: 1}, {message: '^the host blog.example.com clashes with an Ingress in another namespace$'}]
  - name: a host under a wildcard, and the wildcard itself
    object: {<<: *web, spec: {rules: [{host: mine.apps.example.com}, {host: "*.apps.example.com"}, {host: "*.b.apps.example.com"}]}}
    inventory: *others
    assertions: [{violations: 2}, {message: 'host mine\.apps'}, {message: 'host \*\.apps'}]
  - name: a wildcard over hosts
    object: {<<: *web, spec: {rules: [{host: "*.example.com"}]}}
    inventory: *others
    assertions: [{violations: 2}, {message: the Ingress shop}, {message: another namespace}]
  - name: an update keeps a host that clashes, and is judged on the one that it adds
    object:
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request:
        operation: UPDATE
        kind: {group: networking.k8s.io, version: v1, kind: Ingress}
        namespace: a
        oldObject: *blog
        object: {<<: *web, spec: {rules: [{host: blog.example.com}, {host: shop.example.com}]}}
    inventory: *others
    assertions: [{violations: 1}, {message: the Ingress shop}]
- name: sharing within a namespace
  library: unique-ingress-hosts
  parameters: {shareWithinNamespace: true}
  cases:
  - {name: the same namespace, object: *twin, inventory: *others, assertions: [{violations: no}]}
  - {name: another namespace, object: *blog, inventory: *others, assertions: [{violations: 1}]}
  - name: the same namespace, where neither names it
    object: *unplaced
    inventory: [{<<: *web, metadata: {name: shop}}]
    assertions: [{violations: no}]
