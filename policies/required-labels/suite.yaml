apiVersion: test.gatekeeper.sh/v1alpha1
kind: Suite
tests:
- name: required-labels
  policy: policy.yaml
  cases:
  - name: labelled
    object: &pod
      apiVersion: v1
      kind: Pod
      metadata: &labelled {name: web, labels: {owner: shop, environment: production}}
      spec: &spec {containers: [{name: app, image: "app:1"}]}
    assertions: [{violations: no}]
  - name: unlabelled
    object: &bare {<<: *pod, metadata: {name: web}}
    assertions:
    - violations: 2
    - message: '^the label owner is missing$'
    - message: '^the label environment is missing; use one of development, production$'
  - name: an empty value and one that is not listed
    object: {<<: *pod, metadata: {name: web, labels: {owner: "", environment: Production}}}
    assertions: [{violations: 2}, {message: owner is empty}, {message: environment may not be Production}]
  - name: a workload whose Pods would be refused
    object: &deployment {apiVersion: apps/v1, kind: Deployment, metadata: *labelled, spec: {template: {spec: *spec}}}
    assertions: [{violations: 2}, {violations: 2, message: in the Pod template is missing}]
  - name: a CronJob whose Jobs would be refused
    object: &cron
      apiVersion: batch/v1
      kind: CronJob
      metadata: *labelled
      spec:
        jobTemplate:
          metadata: {labels: {owner: shop}}
          spec: &of_jobs {template: {metadata: *labelled, spec: *spec}}
    assertions: [{violations: 1}, {message: environment in the Job template is missing}]
  - name: an update takes a label from a CronJob's Jobs
    object:
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request:
        operation: UPDATE
        kind: {group: batch, version: v1, kind: CronJob}
        oldObject: {<<: *cron, spec: {jobTemplate: {metadata: *labelled, spec: *of_jobs}}}
        object: *cron
    assertions: [{violations: 1}]
  - name: a Job without labels is given its Pods'
    object: &job {apiVersion: batch/v1, kind: Job, metadata: {name: web}, spec: {template: {metadata: *labelled, spec: *spec}}}
    assertions: [{violations: no}]
  - name: a Job with other labels is not
    object: {<<: *job, metadata: {name: web, labels: {owner: shop}}}
    assertions: [{violations: 1}, {message: '^the label environment is missing'}]
  - name: a Pod that a workload makes
    object: &made
      <<: *pod
      metadata: {name: web, ownerReferences: [&owner {apiVersion: apps/v1, kind: ReplicaSet, name: web, controller: true}]}
    assertions: [{violations: 2}]
  - name: a label is removed
    object:
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request: &update {operation: UPDATE, kind: {group: "", version: v1, kind: Pod}, oldObject: *pod, object: *bare}
    assertions: [{violations: 2}]
  - name: an older Pod loses its finalizer
    object:
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request: {<<: *update, oldObject: {<<: *pod, metadata: {name: web, finalizers: [example.com/keep]}}}
    assertions: [{violations: no}]
  - name: an older Pod is debugged
    object:
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request:
        <<: *update
        subResource: ephemeralcontainers
        oldObject: *bare
        object: {<<: *bare, spec: {<<: *spec, ephemeralContainers: [{name: debug, image: "debug:1"}]}}
    assertions: [{violations: no}]
- name: without templates
  library: required-labels
  parameters: {labels: [{key: owner}], ignoreTemplates: true}
  cases:
  - name: only the workload's own labels count
    object: *deployment
    assertions: [{violations: no}]
  - name: so the Pods that it makes are admitted
    object: *made
    assertions: [{violations: no}]
  - name: but not those of a kind that is not judged
    object: {<<: *pod, metadata: {name: web, ownerReferences: [{<<: *owner, apiVersion: example.com/v1, kind: Database}]}}
    assertions: [{violations: 1}]
- name: no labels
  library: required-labels
  parameters: {labels: []}
  invalid: true
