use super::ObjectType;

/// What a format's configuration objects ask for: the kinds in `data.inventory`, and the namespaces to leave alone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub synced: Vec<ObjectType>,
    /// The namespaces whose objects are not synced. Names may start or end with `*`.
    pub unsynced_namespaces: Vec<String>,
    pub exclusions: Exclusions,
}

impl Settings {
    /// Adds what another object asks for.
    pub fn add(&mut self, other: &Self) {
        self.synced.extend_from_slice(&other.synced);
        self.unsynced_namespaces.extend_from_slice(&other.unsynced_namespaces);
        self.exclusions = [&self.exclusions, &other.exclusions].into_iter().sum();
    }
}

/// What the policies that [obey exclusions](super::Conventions::obeys_exclusions) leave alone.
/// Names may start or end with `*`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exclusions {
    /// Namespaces, at the validating webhook.
    pub validation: Vec<String>,
    /// Namespaces, at the mutating webhook.
    pub mutation: Vec<String>,
    /// Namespaces, in audit.
    pub audit: Vec<String>,
    /// Users, at both webhooks.
    pub users: Vec<String>,
    /// A Namespace with this label is left alone at both webhooks.
    pub label: Option<&'static str>,
}

/// All that any of the parts excludes. The first label counts.
impl<'a> std::iter::Sum<&'a Self> for Exclusions {
    fn sum<I: Iterator<Item = &'a Self>>(parts: I) -> Self {
        let mut all = Self::default();
        for part in parts {
            all.validation.extend_from_slice(&part.validation);
            all.mutation.extend_from_slice(&part.mutation);
            all.audit.extend_from_slice(&part.audit);
            all.users.extend_from_slice(&part.users);
            all.label = all.label.or(part.label);
        }
        all
    }
}
