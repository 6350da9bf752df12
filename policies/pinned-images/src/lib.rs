//! Every image, of a container or a volume, is pinned to a version and comes from a listed registry.

use witgate_sdk::{
    image::{Image, Repository},
    prelude::*,
};

#[derive(Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    /// Where images may come from: a host such as `registry.example.com`, or a path below one. Empty allows any.
    #[schemars(inner(pattern(Repository::PREFIX_PATTERN)))]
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

policy!(review, About::new("Images are pinned and come from listed registries").workloads());

fn review(request: &Request, parameters: Parameters) -> Result<Verdict> {
    let mut verdict = Verdict::allow();
    // A resize changes no image.
    if !request.changes_pods()? || request.subresource() == "resize" {
        return Ok(verdict);
    }
    let registries: Vec<_> = parameters.registries.iter().map(|registry| Repository::prefix(registry)).collect();
    // Debugging can only add ephemeral containers, so an older Pod's own images do not stand in its way.
    let is_debugging = request.subresource() == "ephemeralcontainers";
    for field in request.images()?.iter().filter(|field| !is_debugging || field.list == "ephemeralContainers") {
        for fault in faults(&field.reference, &registries, &parameters) {
            verdict.extend([format!("{field}: image {} {fault}", field.reference)]);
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
    if image.digest.is_none() && parameters.require_digest {
        faults.push("is not pinned to a digest".into());
    } else if image.digest.is_none() && parameters.require_pin && matches!(image.tag, None | Some("latest")) {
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
