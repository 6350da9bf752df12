# Images avoid the forbidden tags.
matchConditions:
  - name: pods
    expression: object.kind == 'Pod'
variables:
  - name: forbidden
    expression: params.?forbiddenTags.orValue(['latest'])
  - name: containers
    expression: >-
      object.spec.containers + object.spec.?initContainers.orValue([]) + object.spec.?ephemeralContainers.orValue([])
  # An image with neither a tag nor a digest has the tag `latest`.
  - name: tagged
    expression: >-
      variables.containers.map(it, [it.name, it.image.matches(':[^/]*$') ? it.image.find('[^:]*$') : 'latest'])
  - name: faults
    expression: >-
      variables.tagged.filter(it, it[1] in variables.forbidden).map(it, 'container %s may not use the tag %s'.format(it))
validations:
  - expression: size(variables.faults) == 0
    messageExpression: variables.faults.join('; ')
