//! Names that may start or end with `*`. Matching takes linear time, and allocates nothing.

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glob(String);

impl Glob {
    pub fn list(patterns: &[String]) -> Vec<Self> {
        patterns.iter().cloned().map(Self).collect()
    }

    pub fn any_matches(patterns: &[String], name: &str) -> bool {
        patterns.iter().any(|pattern| matches(pattern, name))
    }

    pub fn matches(&self, name: &str) -> bool {
        matches(&self.0, name)
    }
}

pub(crate) fn matches(pattern: &str, name: &str) -> bool {
    match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
        (None, None) => name == pattern,
        (None, Some(prefix)) => name.starts_with(prefix),
        (Some(suffix), None) => name.ends_with(suffix),
        (Some(rest), Some(_)) => name.contains(rest.strip_suffix('*').unwrap_or(rest)),
    }
}

/// Whether every name made from `generateName` matches, whatever the server appends.
pub(crate) fn matches_generated(pattern: &str, generate_name: &str) -> bool {
    pattern.ends_with('*') && matches(pattern, generate_name)
}

pub(crate) fn is_exact(pattern: &str) -> bool {
    !pattern.starts_with('*') && !pattern.ends_with('*')
}

/// Whether `outer` matches every name that `inner` does.
pub(crate) fn includes(outer: &str, inner: &str) -> bool {
    let rest = inner.strip_prefix('*').unwrap_or(inner);
    (outer.starts_with('*') || !inner.starts_with('*'))
        && (outer.ends_with('*') || !inner.ends_with('*'))
        && matches(outer, rest.strip_suffix('*').unwrap_or(rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_only_at_either_end() {
        let matching = |pattern| ["kube", "kube-system", "my-kube", ""].map(|name| matches(pattern, name));
        assert_eq!(matching("kube"), [true, false, false, false]);
        assert_eq!(matching("kube*"), [true, true, false, false]);
        assert_eq!(matching("*kube"), [true, false, true, false]);
        assert_eq!(matching("*-*"), [false, true, true, false]);
        assert_eq!(matching("*"), [true; 4]);
    }

    #[test]
    fn a_generated_name_matches_only_what_is_open_at_the_end() {
        let matching = ["web-", "web*", "*web-", "*eb*"].map(|pattern| matches_generated(pattern, "web-"));
        assert_eq!(matching, [false, true, false, true]);
    }
}
