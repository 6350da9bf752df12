//! Checks for text that becomes part of a request's path.

/// Whether `name` is a DNS subdomain, as the names of most objects, and all API groups, are.
pub fn is_subdomain(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(is_word)
}

/// Whether `name` is a DNS label, as the names of namespaces and API versions are.
pub fn is_label(name: &str) -> bool {
    name.len() <= 63 && is_word(name)
}

/// The group and version of a well-formed `apiVersion`. The core group is empty.
pub fn split_api_version(api_version: &str) -> Option<(&str, &str)> {
    match api_version.split_once('/') {
        Some((group, version)) => (is_subdomain(group) && is_label(version)).then_some((group, version)),
        None => is_label(api_version).then_some(("", api_version)),
    }
}

fn is_word(word: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    !word.is_empty() && !word.starts_with('-') && !word.ends_with('-') && word.bytes().all(allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_api_version_cannot_leave_its_place_in_a_path() {
        assert_eq!(split_api_version("v1"), Some(("", "v1")));
        assert_eq!(split_api_version("networking.k8s.io/v1"), Some(("networking.k8s.io", "v1")));
        for text in ["", "/v1", "apps/", "../v1", "v1/secrets/x", "apps/v1?x", "apps/v1#", "apps/%2e%2e", "a..b/v1"] {
            assert_eq!(split_api_version(text), None, "{text}");
        }
    }
}
