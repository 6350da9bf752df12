//! Patterns that choose images by their repository.

use witgate_sdk::image::Repository;

/// A host and a path, each of which may hold `*`. A tag or a short name could never match, so neither fits.
pub(crate) const SYNTAX: &str = r"^((\*|localhost|[A-Za-z0-9*-]+(\.[A-Za-z0-9*-]+)+|\[[0-9A-Fa-f:]+\])(:[0-9]+)?|[A-Za-z0-9-]+:[0-9]+)(/[a-z0-9._*-]+)*/?$";

const DOCKER_HUB: &str = "docker.io";

/// The hosts and the paths are compared apart, or `*.example.com` would choose `other.test/a.example.com`.
pub(crate) fn chooses(pattern: &str, repository: &Repository) -> bool {
    let repository = repository.to_string();
    let ((wanted_host, wanted_path), (host, path)) = (parts(pattern), parts(&repository));
    let short_path = path.strip_prefix("library/").filter(|_| host == DOCKER_HUB);
    let is_within = |path| fits(wanted_path, path) || fits(&format!("{wanted_path}/*"), path);
    fits(&wanted_host, &host) && (wanted_path.is_empty() || is_within(path) || short_path.is_some_and(is_within))
}

/// The host has one spelling, so that another does not get an image past a pattern.
fn parts(name: &str) -> (String, &str) {
    let (address, path) = name.split_once('/').unwrap_or((name, ""));
    let address = address.to_ascii_lowercase();
    let with_port = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse::<u16>().ok()?)));
    let (host, port) = with_port.unwrap_or((&address, 443));
    let host = match host.trim_end_matches('.') {
        "index.docker.io" | "registry-1.docker.io" | "registry.hub.docker.com" => DOCKER_HUB,
        other => other,
    };
    (if port == 443 { host.to_owned() } else { format!("{host}:{port}") }, path.trim_end_matches('/'))
}

/// Whether the whole of `text` fits `pattern`, in which `*` stands for any text.
pub(crate) fn fits(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(start).and_then(|text| text.strip_suffix(end));
    between.and_then(|text| middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use witgate_sdk::image::Image;

    use super::*;

    #[test]
    fn a_pattern_chooses_every_spelling_of_its_repositories_and_no_look_alike() {
        for (pattern, chosen, others) in [
            ("*", "nginx localhost:5000/a", ""),
            (
                "example.com",
                "example.com/a Example.COM:443/a example.com.:0443/a/b",
                "example.com:5000/a example.com.test/a",
            ),
            ("example.com/team", "example.com/team example.com/team/a:1", "example.com/teams example.com/a/team"),
            ("example.com/*/app-*", "example.com/a/app-1 example.com/a/b/app-2/c", "example.com/app-1"),
            ("*.example.com/", "a.example.com/b", "example.com/a other.test/a.example.com"),
            ("docker.io/nginx", "nginx index.docker.io/nginx registry-1.docker.io/library/nginx", "a/nginx"),
            ("[::1]:5000", "[::1]:5000/a", "[::1]/a"),
        ] {
            let is_chosen = |image| chooses(pattern, &Image::parse(image).unwrap().repository);
            assert!(chosen.split_whitespace().all(is_chosen), "{pattern}");
            assert!(!others.split_whitespace().any(is_chosen), "{pattern}");
        }
    }
}
