use witgate_sdk::prelude::*;

/// The policy's `spec.parameters`. witgate checks them against this type when the policy is applied.
#[derive(Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    /// Tags that an image may not have.
    forbidden_tags: Vec<String>,
}

impl Default for Parameters {
    fn default() -> Self {
        Self { forbidden_tags: vec!["latest".into()] }
    }
}

policy!(review, About::new("Images avoid the forbidden tags").workloads());

fn review(request: &Request, parameters: Parameters) -> Result<Verdict> {
    let mut messages = Vec::new();
    for container in request.containers()? {
        let name = container.image.rsplit('/').next().unwrap_or_default();
        // An image with neither a tag nor a digest has the tag `latest`.
        let tag = name.split_once(':').map_or("latest", |(_, tag)| tag);
        if parameters.forbidden_tags.iter().any(|forbidden| forbidden == tag) {
            messages.push(format!("container {} may not use the tag {tag}", container.name));
        }
    }
    Ok(messages.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use witgate_sdk::testing::Case;

    use super::*;

    fn pod(image: &str) -> Case {
        Case::new(json!({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "web", "image": image}]}}))
    }

    #[test]
    fn a_versioned_image_is_allowed() -> Result<()> {
        assert!(pod("nginx:1.27").review(review)?.is_allowed());
        Ok(())
    }

    #[test]
    fn a_forbidden_tag_is_denied() -> Result<()> {
        assert_eq!(pod("nginx").review(review)?.messages, ["container web may not use the tag latest"]);
        assert!(!pod("nginx:edge").parameters(json!({"forbiddenTags": ["edge"]})).review(review)?.is_allowed());
        Ok(())
    }
}
