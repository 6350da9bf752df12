# What all rules share: a Rego library, and CEL variables.
lib: |
  package lib.pod
  spec := input.review.object.spec
  containers[container] { container := spec.containers[_] }
  containers[container] { container := spec.initContainers[_] }
  has(list, item) { list[_] == item }
  outside(number, range) { number < range.least }
  outside(number, range) { number > range.most }
variables:
- name: spec
  expression: variables.anyObject.spec
- name: containers
  expression: "variables.spec.containers + (has(variables.spec.initContainers) ? variables.spec.initContainers : [])"
---
# Each rule says the same in Rego and in CEL, and is used with two sets of parameters.
- kind: Images
  parameters: [{registries: [registry.example.com]}, {registries: [mirror.example.com, registry.example.com]}]
  rego: |
    violation[{"msg": msg}] {
      container := pod.containers[_]
      not is_listed(container.image)
      msg := sprintf("%s takes %s from outside %v", [container.name, container.image, input.parameters.registries])
    }
    violation[{"msg": msg}] {
      container := pod.containers[_]
      not is_pinned(container.image)
      msg := sprintf("%s does not pin %s", [container.name, container.image])
    }
    is_listed(image) { startswith(image, concat("", [input.parameters.registries[_], "/"])) }
    is_pinned(image) { contains(image, "@sha256:") }
    is_pinned(image) { regex.match(`:[^/]+$`, image); not endswith(image, ":latest") }
  cel: >-
    variables.containers.all(c, variables.params.registries.exists(r, c.image.startsWith(r + '/'))
    && (c.image.contains('@sha256:') || c.image.matches(':[^/]+$') && !c.image.endsWith(':latest')))
- kind: Labels
  parameters: [{keys: [app, team], pattern: "^[a-z][a-z0-9-]*$"}, {keys: [app], pattern: "^shop-"}]
  rego: |
    violation[{"msg": msg}] {
      key := input.parameters.keys[_]
      value := object.get(input.review.object.metadata, ["labels", key], "")
      not regex.match(input.parameters.pattern, value)
      msg := sprintf("the label %s is %q, which does not match %s", [key, value, input.parameters.pattern])
    }
  cel: >-
    variables.params.keys.all(key,
    variables.anyObject.metadata.?labels[?key].orValue('').matches(variables.params.pattern))
- kind: Annotations
  parameters: [{reserved: [platform.example.com/]}, {reserved: [debug., scheduler.alpha.]}]
  rego: |
    violation[{"msg": msg}] {
      found := {key | input.review.object.metadata.annotations[key]; startswith(key, input.parameters.reserved[_])}
      count(found) > 0
      msg := sprintf("these annotations are reserved: %s", [concat(", ", found)])
    }
  cel: >-
    !has(variables.anyObject.metadata.annotations) || variables.anyObject.metadata.annotations.all(key,
    !variables.params.reserved.exists(prefix, key.startsWith(prefix)))
- kind: Ceiling
  parameters: [{resource: cpu, most: 500m}, {resource: memory, most: 2Gi}]
  rego: |
    violation[{"msg": msg}] {
      container := pod.containers[_]
      limit := container.resources.limits[input.parameters.resource]
      units.parse(limit) > units.parse(input.parameters.most)
      msg := sprintf("%s may use %s, which is more than %s", [container.name, limit, input.parameters.most])
    }
  cel: >-
    variables.containers.all(c, !quantity(c.?resources.?limits[?variables.params.resource].orValue('0'))
    .isGreaterThan(quantity(variables.params.most)))
- kind: Resources
  parameters: [{part: requests, names: [cpu, memory]}, {part: limits, names: [cpu, memory, ephemeral-storage]}]
  rego: |
    violation[{"msg": msg}] {
      container := pod.containers[_]
      stated := {name | container.resources[input.parameters.part][name]}
      missing := {name | name := input.parameters.names[_]} - stated
      count(missing) > 0
      msg := sprintf("%s lacks %s for %v", [container.name, input.parameters.part, missing])
    }
  cel: >-
    variables.containers.all(c, variables.params.names.all(name,
    c.?resources[?variables.params.part][?name].hasValue()))
- kind: Burst
  parameters: [{resource: cpu, factor: 4}, {resource: memory, factor: 2}]
  rego: |
    amount(container, part) := units.parse(container.resources[part][input.parameters.resource])
    violation[{"msg": msg}] {
      container := pod.containers[_]
      amount(container, "limits") > amount(container, "requests") * input.parameters.factor
      msg := sprintf("%s may burst to over %d times its request", [container.name, input.parameters.factor])
    }
  cel: >-
    variables.containers.all(c, !c.?resources.?requests[?variables.params.resource].hasValue()
    || quantity(c.resources.?limits[?variables.params.resource].orValue('0')).asApproximateFloat()
    <= quantity(c.resources.requests[variables.params.resource]).asApproximateFloat() * double(variables.params.factor))
- kind: Probes
  parameters: [{probe: livenessProbe, ways: [httpGet, grpc]}, {probe: readinessProbe, ways: [tcpSocket, exec, httpGet]}]
  rego: |
    violation[{"msg": msg}] {
      container := pod.spec.containers[_]
      not is_probed(container)
      msg := sprintf("%s needs a %s by one of %v", [container.name, input.parameters.probe, input.parameters.ways])
    }
    is_probed(container) { container[input.parameters.probe][input.parameters.ways[_]] }
  cel: >-
    variables.spec.containers.all(c, variables.params.probe in c
    && variables.params.ways.exists(way, way in c[variables.params.probe]))
- kind: Hardening
  parameters: [{field: readOnlyRootFilesystem, value: true}, {field: allowPrivilegeEscalation, value: false}]
  rego: |
    violation[{"msg": msg}] {
      container := pod.containers[_]
      object.get(container, ["securityContext", input.parameters.field], null) != input.parameters.value
      msg := sprintf("%s must set %s to %v", [container.name, input.parameters.field, input.parameters.value])
    }
  cel: >-
    variables.containers.all(c,
    c.?securityContext[?variables.params.field].orValue(!variables.params.value) == variables.params.value)
- kind: Identity
  parameters: [{field: runAsUser, least: 100, most: 65000}, {field: runAsGroup, least: 100, most: 999}]
  rego: |
    identity(container) := id {
      id := container.securityContext[input.parameters.field]
    } else := id {
      id := pod.spec.securityContext[input.parameters.field]
    } else := 0
    violation[{"msg": msg}] {
      container := pod.containers[_]
      pod.outside(identity(container), input.parameters)
      msg := sprintf("%s has %d as its %s", [container.name, identity(container), input.parameters.field])
    }
  cel: >-
    variables.containers.map(c, c.?securityContext[?variables.params.field]
    .orValue(variables.spec.?securityContext[?variables.params.field].orValue(0)))
    .all(id, id >= variables.params.least && id <= variables.params.most)
- kind: AddedCapabilities
  parameters: [{allowed: [NET_BIND_SERVICE]}, {allowed: [CHOWN, KILL, SETGID, SETUID, SYS_PTRACE]}]
  rego: |
    violation[{"msg": msg}] {
      container := pod.containers[_]
      added := container.securityContext.capabilities.add[_]
      not pod.has(input.parameters.allowed, added)
      msg := sprintf("%s may not add %s", [container.name, added])
    }
  cel: >-
    variables.containers.all(c,
    c.?securityContext.?capabilities.?add.orValue([]).all(added, added in variables.params.allowed))
- kind: DroppedCapabilities
  parameters: [{required: [ALL]}, {required: [NET_RAW]}]
  rego: |
    violation[{"msg": msg}] {
      container := pod.containers[_]
      dropped := {upper(name) | name := container.securityContext.capabilities.drop[_]}
      required := input.parameters.required[_]
      not dropped[required]
      msg := sprintf("%s must drop %s", [container.name, required])
    }
  cel: >-
    variables.containers.all(c, variables.params.required.all(required,
    c.?securityContext.?capabilities.?drop.orValue([]).exists(name, name.upperAscii() == required)))
- kind: Ports
  parameters: [{field: hostPort, least: 30000, most: 32767}, {field: containerPort, least: 1024, most: 49151}]
  rego: |
    violation[{"msg": msg}] {
      container := pod.containers[_]
      port := container.ports[_][input.parameters.field]
      pod.outside(port, input.parameters)
      msg := sprintf("%s may not have the %s %d", [container.name, input.parameters.field, port])
    }
  cel: >-
    variables.containers.all(c, c.?ports.orValue([]).filter(p, variables.params.field in p)
    .all(p, p[variables.params.field] >= variables.params.least && p[variables.params.field] <= variables.params.most))
- kind: Volumes
  parameters: [{types: [configMap, secret, projected]}, {types: [emptyDir, persistentVolumeClaim, configMap, projected]}]
  rego: |
    violation[{"msg": msg}] {
      volume := pod.spec.volumes[_]
      volume[type]
      type != "name"
      not pod.has(input.parameters.types, type)
      msg := sprintf("the volume %s may not be a %s", [volume.name, type])
    }
  cel: >-
    variables.spec.?volumes.orValue([]).all(v, variables.params.types.exists(known, known in v))
- kind: Credentials
  parameters: [{pattern: "(?i)password|token"}, {pattern: "_(KEY|SECRET)$"}]
  rego: |
    violation[{"msg": msg}] {
      container := pod.containers[_]
      variable := container.env[_]
      variable.value
      regex.match(input.parameters.pattern, variable.name)
      msg := sprintf("%s must take %s from a Secret", [container.name, variable.name])
    }
  cel: >-
    variables.containers.all(c,
    c.?env.orValue([]).all(v, !has(v.value) || !v.name.matches(variables.params.pattern)))
- kind: Mounts
  parameters: [{below: [/etc/]}, {below: [/usr/, /var/run/]}]
  rego: |
    violation[{"msg": msg}] {
      container := pod.containers[_]
      mount := container.volumeMounts[_]
      strings.any_prefix_match(mount.mountPath, input.parameters.below)
      not mount.readOnly
      msg := sprintf("%s must mount %s read-only", [container.name, mount.mountPath])
    }
  cel: >-
    variables.containers.all(c, c.?volumeMounts.orValue([]).all(m,
    m.?readOnly.orValue(false) || !variables.params.below.exists(prefix, m.mountPath.startsWith(prefix))))
- kind: HostAccess
  parameters: [{fields: [hostNetwork]}, {fields: [hostPID, hostIPC, shareProcessNamespace]}]
  rego: |
    violation[{"msg": msg}] {
      field := input.parameters.fields[_]
      pod.spec[field]
      msg := sprintf("%s may not set %s", [input.review.object.metadata.name, field])
    }
  cel: >-
    variables.params.fields.all(field, !(field in variables.spec) || !variables.spec[field])
