//! The names that a guest may hand to the host. None of them can change the shape of a URL path.

fn is_made_of(text: &str, longest: usize, others: &[u8]) -> bool {
    text.len() <= longest
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || others.contains(&byte))
}

pub fn is_namespace(name: &str) -> bool {
    is_made_of(name, 63, b"-")
}

pub fn is_api_version(text: &str) -> bool {
    match text.split_once('/') {
        Some((group, version)) => is_made_of(group, 253, b"-.") && is_made_of(version, 63, b"-"),
        None => is_made_of(text, 63, b"-"),
    }
}

pub fn is_kind(kind: &str) -> bool {
    is_made_of(&kind.to_ascii_lowercase(), 63, b"-")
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
    described.into_iter().any(|own| [group, "*"].contains(&own.0) && [kind, "*"].contains(&own.1))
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
            assert!(!is_object_name(name) && !is_namespace(name) && !is_kind(name), "{name:?}");
        }
        for api_version in ["", "/", "apps/", "../v1", "apps/v1/x", "v1?x", "apps/.."] {
            assert!(!is_api_version(api_version), "{api_version:?}");
        }
        assert!(is_rbac_name("Domain Admins") && !["a /b", "a\nb", " a", ".."].into_iter().any(is_rbac_name));
        assert!(is_object_name("system:controller:a.b") && is_namespace("team-1") && is_kind("PodDisruptionBudget"));
        assert!(is_api_version("v1") && is_api_version("networking.k8s.io/v1beta1"));
    }
}
