package forbidden_tags_test

import data.forbidden_tags

pod(image) := {"spec": {"containers": [{"name": "web", "image": image}]}}

messages(image, parameters) := {result.msg | some result in results} if {
	results := forbidden_tags.violation with input as {"review": {"object": pod(image)}, "parameters": parameters}
}

test_latest_is_denied[image] if {
	some image in ["nginx:latest", "nginx", "registry.example.com:5000/nginx"]
	messages(image, {}) == {"container web may not use the tag latest"}
}

test_a_version_is_allowed if {
	messages("nginx:1.27", {}) == set()
}

test_other_tags_can_be_forbidden if {
	messages("nginx:1.27", {"forbiddenTags": ["1.27"]}) == {"container web may not use the tag 1.27"}
}
