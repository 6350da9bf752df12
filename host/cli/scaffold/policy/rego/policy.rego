# Images avoid the forbidden tags.
package forbidden_tags

forbidden := object.get(input.parameters, "forbiddenTags", ["latest"])

violation contains {"msg": $"container {container.name} may not use the tag {tag}"} if {
	some list in ["containers", "initContainers", "ephemeralContainers"]
	some container in input.review.object.spec[list]
	tag := tag_of(container.image)
	tag in forbidden
}

# An image with neither a tag nor a digest has the tag `latest`.
default tag_of(_) := "latest"

tag_of(image) := regex.find_all_string_submatch_n(`:([^/]*)$`, image, 1)[0][1]
