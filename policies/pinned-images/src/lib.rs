//! Every container's image is pinned to a version and comes from a listed registry.

use witgate_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    /// Where images may come from: a host such as `registry.example.com`, or a path below one. Empty allows any.
    #[serde(default)]
    registries: Vec<String>,
    /// Accept only a digest as a pin. Otherwise any tag but `latest` is one too.
    #[serde(default)]
    require_digest: bool,
}

policy!(review, About::new("Images are pinned and come from listed registries").workloads());

fn review(request: &Request, Parameters { registries, require_digest }: Parameters) -> Result<Verdict> {
    let mut faults = Vec::new();
    for container in request.containers()? {
        let image = Image::parse(&container.image);
        let mut fault =
            |fault: &str| faults.push(format!("container {}: image {} {fault}", container.name, container.image));
        if !registries.is_empty() && !registries.iter().any(|registry| image.is_from(registry)) {
            fault(&format!("is not from an allowed registry ({})", registries.join(", ")));
        }
        if image.digest.is_none() && require_digest {
            fault("is not pinned to a digest");
        } else if image.digest.is_none() && matches!(image.tag, None | Some("" | "latest")) {
            fault("is not pinned; give a digest, or a tag other than latest");
        }
    }
    Ok(faults.into_iter().collect())
}

struct Image<'a> {
    /// With its host, as a container runtime resolves it.
    repository: String,
    tag: Option<&'a str>,
    digest: Option<&'a str>,
}

impl<'a> Image<'a> {
    fn parse(reference: &'a str) -> Self {
        let (named, digest) =
            reference.split_once('@').map_or((reference, None), |(name, digest)| (name, Some(digest)));
        // A colon before a slash belongs to a port.
        let (name, tag) = match named.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (named, None),
        };
        let is_host =
            |part: &str| part == "localhost" || part.contains(|c: char| c == '.' || c == ':' || c.is_uppercase());
        let (host, path) = name.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or(("docker.io", name));
        let library = if host == "docker.io" && !path.contains('/') { "library/" } else { "" };
        Self {
            repository: format!("{host}/{library}{path}"),
            tag,
            digest: digest.filter(|digest| digest.contains(':')),
        }
    }

    /// Whole path segments must match, so `example.com` does not cover `example.com.evil.test`.
    fn is_from(&self, registry: &str) -> bool {
        let rest = self.repository.strip_prefix(registry.trim_end_matches('/'));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

#[cfg(test)]
mod tests {
    use witgate_sdk::testing::Case;

    use super::*;

    fn messages(image: &str, parameters: Value) -> String {
        let pod = json!({"kind": "Pod", "spec": {"initContainers": [{"name": "app", "image": image}]}});
        Case::new(pod).parameters(parameters).review(review).unwrap().messages.join("\n")
    }

    #[test]
    fn only_whole_segments_of_a_registry_match() {
        let judge = |image| {
            messages(image, json!({"registries": ["example.com", "localhost:5000/team/", "docker.io/library"]}))
        };
        for image in ["example.com/app:1", "localhost:5000/team/app:1", "nginx:1", "docker.io/nginx:1"] {
            assert_eq!(judge(image), "");
        }
        for image in ["example.com.evil.test/app:1", "example.com:81/a:1", "localhost:5000/teams/a:1", "a/b:1"] {
            assert!(judge(image).contains("is not from an allowed registry"), "{image}");
        }
    }

    #[test]
    fn a_digest_or_a_tag_other_than_latest_is_a_pin() {
        for image in ["app:1.2", "app@sha256:ab", "app:latest@sha256:ab"] {
            assert_eq!(messages(image, json!({})), "");
        }
        for image in ["app", "app:", "app@", "app:latest", "localhost:5000/app"] {
            assert!(messages(image, json!({})).contains("is not pinned"), "{image}");
        }
        let strict = messages("app:1.2", json!({"requireDigest": true}));
        assert_eq!(strict, "container app: image app:1.2 is not pinned to a digest");
    }
}
