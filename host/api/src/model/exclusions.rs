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
