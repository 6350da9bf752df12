//! Rewrites the images of Pods, so that they are pulled from a mirror.

use std::collections::{BTreeMap, BTreeSet};

use witgate_sdk::{
    image::{Image, Repository},
    prelude::*,
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Parameters {
    /// Maps a registry, or a path below one, to what replaces it, such as `docker.io: mirror.example.com/hub`.
    #[schemars(extend(
        "propertyNames" = {"pattern": Repository::PREFIX_PATTERN},
        "additionalProperties" = {"type": "string", "pattern": Repository::PREFIX_PATTERN},
    ))]
    mirrors: BTreeMap<String, String>,
}

struct Mirror {
    from: Repository,
    to: Repository,
}

policy!(review, About::new("Has Pods pull their images from a mirror").kind("", "Pod").mutates());

fn review(request: &Request, parameters: Parameters) -> Result<Verdict> {
    let mirror = |(from, to): (&String, &String)| Mirror { from: Repository::prefix(from), to: Repository::prefix(to) };
    let mirrors: Vec<_> = parameters.mirrors.iter().map(mirror).collect();
    let mut changes = Vec::new();
    for field in request.new_images()? {
        changes.extend(mirrored(&field.reference, &mirrors)?.map(|reference| (field, reference)));
    }
    if changes.is_empty() || request.is_static_pod()? {
        return Ok(Verdict::allow());
    }
    // Such an image is on the node already, under the name that the Pod gives.
    let never_pulled =
        request.containers()?.into_iter().filter(|one| one.image_pull_policy.as_deref() == Some("Never"));
    let never_pulled: BTreeSet<_> = never_pulled.map(|container| container.name).collect();
    changes.retain(|(field, _)| field.list == "volumes" || !never_pulled.contains(&field.name));
    let patch: Vec<_> = changes.iter().map(|(field, reference)| field.replacement(reference)).collect();
    Ok(if patch.is_empty() { Verdict::allow() } else { Verdict::allow().with_patch(patch.into()) })
}

/// `None` for an image that stays as it is.
fn mirrored(reference: &str, mirrors: &[Mirror]) -> Result<Option<String>> {
    let Some(image) = Image::parse(reference) else { return Ok(None) };
    // The API server may call a mutator again with its own result.
    if mirrors.iter().any(|mirror| image.repository.is_within(&mirror.to)) {
        return Ok(None);
    }
    let matching = mirrors.iter().filter_map(|mirror| Some((&mirror.to, image.repository.below(&mirror.from)?)));
    let Some((to, rest)) = matching.min_by_key(|(_, rest)| rest.len()) else { return Ok(None) };
    let repository = format!("{to}{rest}");
    if !repository.contains('/') {
        return Err(
            format!("the mirror {to} stands for the whole repository of {reference}, so it needs a path").into()
        );
    }
    Ok(Some(Image { repository: Repository::prefix(&repository), ..image }.to_string()))
}

#[cfg(test)]
mod tests {
    use witgate_sdk::testing::Case;

    use super::*;

    fn rewritten(image: &str) -> Result<String> {
        let mirrors = json!({
            "index.docker.io": "mirror.test:5000/hub/",
            "docker.io/team": "mirror.test:5000/team",
            "docker.io/direct": "docker.io/direct",
            "docker.io/library/lost": "other.test",
            "example.com": "example.com/cache",
            "localhost:5000": "mirror.test:5000/local",
        });
        let pod = json!({"kind": "Pod", "spec": {"containers": [{"name": "app", "image": image}]}});
        let outcome = Case::new(pod).parameters(json!({"mirrors": mirrors})).review(review)?;
        Ok(outcome.object["spec"]["containers"][0]["image"].as_str().unwrap().to_owned())
    }

    #[test]
    fn the_longest_prefix_is_replaced_once() {
        let digest = format!("sha256:{}", "0a".repeat(32));
        for (image, expected) in [
            ("nginx", "mirror.test:5000/hub/library/nginx"),
            ("docker.io/nginx:1", "mirror.test:5000/hub/library/nginx:1"),
            ("teams/app:1", "mirror.test:5000/hub/teams/app:1"),
            ("team/app:1", "mirror.test:5000/team/app:1"),
            ("EXAMPLE.com/app", "example.com/cache/app"),
            ("localhost:5000/app:1", "mirror.test:5000/local/app:1"),
            (&format!("app:1@{digest}"), &format!("mirror.test:5000/hub/library/app:1@{digest}")),
        ] {
            assert_eq!([rewritten(image).unwrap(), rewritten(expected).unwrap()], [expected; 2]);
        }
    }

    #[test]
    fn other_images_keep_their_spelling() {
        for image in
            ["direct/app", "example.com:81/app", "example.com.other.test/app", "localhost/app", "not valid", ""]
        {
            assert_eq!(rewritten(image).unwrap(), image);
        }
    }

    #[test]
    fn a_host_alone_never_becomes_an_image_of_docker_hub() {
        assert!(rewritten("lost:1").unwrap_err().to_string().contains("needs a path"));
    }
}
