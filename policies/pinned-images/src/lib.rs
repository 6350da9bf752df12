//! Every image, of a container or a volume, is pinned to a version and comes from a listed registry.

mod image;

use image::{Image, Repository};
use witgate_sdk::prelude::*;

/// A host, with a port if the images name one, and then any number of path segments.
const REGISTRY: &str = r"^(localhost|[A-Za-z0-9-]*[.:][A-Za-z0-9.:-]+|\[[0-9A-Fa-f:]+\](:[0-9]+)?)(/[a-z0-9._-]+)*/?$";

#[derive(Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    /// Where images may come from: a host such as `registry.example.com`, or a path below one. Empty allows any.
    #[schemars(inner(pattern(REGISTRY)))]
    registries: Vec<String>,
    /// Demand a digest, or a tag other than `latest`. Turn it off to check only the registry.
    require_pin: bool,
    /// Demand a digest.
    require_digest: bool,
}

impl Default for Parameters {
    fn default() -> Self {
        Self { registries: Vec::new(), require_pin: true, require_digest: false }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
    ephemeral_containers: Option<Vec<Container>>,
    volumes: Option<Vec<Volume>>,
}

#[derive(Deserialize)]
struct Container {
    name: Option<String>,
    image: Option<String>,
}

#[derive(Deserialize)]
struct Volume {
    name: Option<String>,
    image: Option<ImageSource>,
}

#[derive(Deserialize)]
struct ImageSource {
    reference: Option<String>,
}

policy!(review, About::new("Images are pinned and come from listed registries").workloads());

fn review(request: &Request, parameters: Parameters) -> Result<Verdict> {
    let mut verdict = Verdict::allow();
    // A resize changes no image.
    let is_judged = request.changes_pods()? && request.subresource() != "resize";
    let Some(mut spec): Option<Spec> = (if is_judged { request.pod_spec()? } else { None }) else { return Ok(verdict) };
    // Debugging can only add ephemeral containers, so an older Pod's own images do not stand in its way.
    if request.subresource() == "ephemeralcontainers" {
        spec = Spec { containers: None, init_containers: None, volumes: None, ..spec };
    }
    let Spec { containers, init_containers, ephemeral_containers, volumes } = spec;
    let registries: Vec<_> = parameters.registries.iter().map(|registry| Repository::prefix(registry)).collect();
    let mut judge = |user: &str, name: Option<String>, reference: Option<String>| {
        let (name, reference) = (name.unwrap_or_default(), reference.unwrap_or_default());
        for fault in faults(&reference, &registries, &parameters) {
            verdict.extend([format!("{user} {name}: image {reference} {fault}")]);
        }
    };
    for Container { name, image } in [containers, init_containers, ephemeral_containers].into_iter().flatten().flatten()
    {
        judge("container", name, image);
    }
    for Volume { name, image } in volumes.into_iter().flatten() {
        if let Some(ImageSource { reference }) = image {
            judge("volume", name, reference);
        }
    }
    Ok(verdict)
}

fn faults(reference: &str, registries: &[Repository], parameters: &Parameters) -> Vec<String> {
    let Some(image) = Image::parse(reference) else { return vec!["is not a valid reference".into()] };
    let mut faults = Vec::new();
    if !registries.is_empty() && !registries.iter().any(|registry| image.repository.is_within(registry)) {
        faults.push(format!("is not from an allowed registry ({})", parameters.registries.join(", ")));
    }
    if !image.has_digest && parameters.require_digest {
        faults.push("is not pinned to a digest".into());
    } else if !image.has_digest && parameters.require_pin && matches!(image.tag, None | Some("latest")) {
        faults.push("is not pinned; give a digest, or a tag other than latest".into());
    }
    faults
}

#[cfg(test)]
mod tests {
    use witgate_sdk::testing::Case;

    use super::*;

    fn messages(image: &str, parameters: Value) -> String {
        let image = image.replace("DIGEST", &format!("sha256:{}", "0a".repeat(32)));
        let pod = json!({"kind": "Pod", "spec": {"initContainers": [{"name": "app", "image": image}]}});
        Case::new(pod).parameters(parameters).review(review).unwrap().messages.join("\n")
    }

    #[test]
    fn only_whole_segments_of_a_registry_match() {
        let registries = ["Example.com", "localhost:5000/team/", "index.docker.io/library", "[::1]:5000"];
        let judge = |image| messages(image, json!({"registries": registries}));
        for image in [
            "example.com/app:1",
            "EXAMPLE.com/a/b/c:1",
            "localhost:5000/team/app:1",
            "localhost:5000/team:1",
            "[::1]:5000/app:1",
            "nginx:1",
            "library/nginx:1",
            "docker.io/nginx:1",
            "index.docker.io/nginx:1",
        ] {
            assert_eq!(judge(image), "");
        }
        for image in [
            "example.com.other.test/app:1",
            "notexample.com/app:1",
            "sub.example.com/app:1",
            "other.test/example.com/app:1",
            "example.com:81/a:1",
            "localhost:5000/teams/a:1",
            "localhost/team/a:1",
            "Library/nginx:1",
            "a/b:1",
        ] {
            assert!(judge(image).contains("is not from an allowed registry"), "{image}");
        }
        // With no slash, it is a repository of the default registry, and its tag.
        assert!(messages("example.com:1", json!({"registries": ["example.com"]})).contains("is not from"));
    }

    #[test]
    fn a_digest_or_a_tag_other_than_latest_is_a_pin() {
        for image in ["app:1.2", "app@DIGEST", "app:latest@DIGEST", "a__b/c--d.e:_V1"] {
            assert_eq!(messages(image, json!({})), "");
        }
        for image in ["app", "app:latest", "localhost:5000/app"] {
            assert!(messages(image, json!({})).contains("is not pinned"), "{image}");
            assert_eq!(messages(image, json!({"requirePin": false})), "");
        }
        let strict = messages("app:1.2", json!({"requireDigest": true}));
        assert_eq!(strict, "container app: image app:1.2 is not pinned to a digest");
    }

    #[test]
    fn what_no_runtime_would_pull_is_refused() {
        for image in [
            "",
            "app:",
            "app@",
            "app@sha256:ab",
            "app:latest ",
            "App:1",
            "example.com/",
            "example.com//app:1",
            "example.com/team/../other/app:1",
            "example.com@other.test/app:1",
            "example.com:x/app:1",
            "https://example.com/app:1",
            "ex\u{430}mple.com/app:1",
        ] {
            assert!(messages(image, json!({})).ends_with("is not a valid reference"), "{image}");
        }
    }
}
