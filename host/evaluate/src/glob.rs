/// A name that may start or end with `*`. Matching takes linear time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Glob {
    Exact(String),
    Prefix(String),
    Suffix(String),
    Part(String),
}

impl Glob {
    pub(crate) fn new(pattern: &str) -> Self {
        match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
            (None, None) => Self::Exact(pattern.to_owned()),
            (None, Some(prefix)) => Self::Prefix(prefix.to_owned()),
            (Some(suffix), None) => Self::Suffix(suffix.to_owned()),
            (Some(rest), Some(_)) => Self::Part(rest.strip_suffix('*').unwrap_or(rest).to_owned()),
        }
    }

    pub fn list(patterns: &[String]) -> Vec<Self> {
        patterns.iter().map(|pattern| Self::new(pattern)).collect()
    }

    /// For a short list that is seldom asked.
    pub fn any_matches(patterns: &[String], name: &str) -> bool {
        patterns.iter().any(|pattern| Self::new(pattern).matches(name))
    }

    pub fn matches(&self, name: &str) -> bool {
        match self {
            Self::Exact(exact) => name == exact,
            Self::Prefix(prefix) => name.starts_with(prefix),
            Self::Suffix(suffix) => name.ends_with(suffix),
            Self::Part(part) => name.contains(part),
        }
    }

    /// Whether every name made from `generateName` matches, whatever the server appends.
    pub(crate) fn matches_generated(&self, generate_name: &str) -> bool {
        matches!(self, Self::Prefix(_) | Self::Part(_)) && self.matches(generate_name)
    }

    pub(crate) fn exact(&self) -> Option<&str> {
        match self {
            Self::Exact(exact) => Some(exact),
            _ => None,
        }
    }
}

pub(crate) fn any_matches(globs: &[Glob], name: &str) -> bool {
    globs.iter().any(|glob| glob.matches(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_only_at_either_end() {
        let matching = |pattern| ["kube", "kube-system", "my-kube", ""].map(|name| Glob::new(pattern).matches(name));
        assert_eq!(matching("kube"), [true, false, false, false]);
        assert_eq!(matching("kube*"), [true, true, false, false]);
        assert_eq!(matching("*kube"), [true, false, true, false]);
        assert_eq!(matching("*-*"), [false, true, true, false]);
        assert_eq!(matching("*"), [true; 4]);
    }

    #[test]
    fn a_generated_name_matches_only_what_is_open_at_the_end() {
        let matching = ["web-", "web*", "*web-", "*eb*"].map(|pattern| Glob::new(pattern).matches_generated("web-"));
        assert_eq!(matching, [false, true, false, true]);
    }
}
