//! The names that Kubernetes allows. None of them can change the shape of a URL path.

/// Whether `name` is a DNS label, as the names of namespaces and API versions are.
pub fn is_label(name: &str) -> bool {
    name.len() <= 63 && is_word(name)
}

/// Whether `name` is a DNS subdomain, as the names of most objects, and all API groups, are.
pub fn is_subdomain(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(is_word)
}

fn is_word(word: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    !word.is_empty() && !word.starts_with('-') && !word.ends_with('-') && word.bytes().all(allowed)
}

/// The group and version of a well-formed `apiVersion`. The core group is empty.
pub fn split_api_version(api_version: &str) -> Option<(&str, &str)> {
    match api_version.split_once('/') {
        Some((group, version)) => (is_subdomain(group) && is_label(version)).then_some((group, version)),
        None => is_label(api_version).then_some(("", api_version)),
    }
}

pub fn is_api_version(text: &str) -> bool {
    split_api_version(text).is_some()
}

pub fn is_kind(kind: &str) -> bool {
    is_label(&kind.to_ascii_lowercase())
}

/// Looser than a DNS name, since RBAC objects and users have names such as `system:auth@example`.
pub fn is_object_name(name: &str) -> bool {
    let is_safe = |c: char| !c.is_control() && !c.is_whitespace() && !matches!(c, '/' | '\\' | '%' | '?' | '#');
    !matches!(name, "" | "." | "..") && name.len() <= 253 && name.chars().all(is_safe)
}

/// Roles and bindings are often named after a directory's groups, such as `Domain Admins`.
pub fn is_rbac_name(name: &str) -> bool {
    name.trim() == name && is_object_name(&name.replace(' ', "_"))
}

pub fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

/// Whether a kind is one of the groups and kinds that a guest describes, where `*` stands for any.
pub fn is_among<'a>(group: &str, kind: &str, described: impl IntoIterator<Item = (&'a str, &'a str)>) -> bool {
    described.into_iter().any(|listed| [group, "*"].contains(&listed.0) && [kind, "*"].contains(&listed.1))
}

/// As `apps/Deployment`, or in the core group `Pod`.
pub fn group_kind(group: &str, kind: &str) -> String {
    if group.is_empty() { kind.to_owned() } else { format!("{group}/{kind}") }
}

/// Quotes a guest's text for a message, cut to a length that people read.
pub fn quoted(text: &str) -> String {
    format!("{:?}", &text[..text.floor_char_boundary(300)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_reach_another_path() {
        for name in ["", ".", "..", "a/b", "../secrets", "%2e%2e", "a?watch=1", "a#b", "a\nb", "a b", "a\\b"] {
            assert!(!is_object_name(name) && !is_label(name) && !is_kind(name), "{name:?}");
        }
        for api_version in
            ["", "/", "apps/", "../v1", "apps/v1/x", "v1?x", "apps/..", "/v1", "apps/v1#", "apps/%2e%2e", "a..b/v1"]
        {
            assert!(!is_api_version(api_version), "{api_version:?}");
        }
        assert!(is_rbac_name("Domain Admins") && !["a /b", "a\nb", " a", ".."].into_iter().any(is_rbac_name));
        assert!(is_object_name("system:controller:a.b") && is_label("team-1") && is_kind("PodDisruptionBudget"));
        assert_eq!(split_api_version("v1"), Some(("", "v1")));
        assert_eq!(split_api_version("networking.k8s.io/v1"), Some(("networking.k8s.io", "v1")));
    }

    #[test]
    fn a_dns_name_is_bounded_and_has_no_dash_at_an_end() {
        assert_eq!([63, 64].map(|length| is_label(&"a".repeat(length))), [true, false]);
        assert_eq!([253, 254].map(|length| is_subdomain(&"a".repeat(length))), [true, false]);
        assert!(!["a-", "-a", "a-.b", "A"].into_iter().any(|name| is_label(name) || is_subdomain(name)));
    }
}
