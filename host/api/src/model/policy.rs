use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use super::{Edit, Expansion, Id, ObjectType, Principal, Rule, Source};
use crate::resources::{Action, Match, Operation, Rollout};

/// A guest bound to parameters and to the requests that it checks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Policy {
    pub id: Id,
    #[serde(flatten, serialize_with = "write_conventions", deserialize_with = "read_conventions")]
    pub conventions: Conventions,
    pub source: Source,
    /// Always an object.
    pub parameters: Value,
    pub matches: Match,
    /// Narrows the operations at [`Point::Admission`] alone. Empty means all.
    pub admission_operations: Vec<Operation>,
    pub enforcement: Enforcement,
    /// Qualifies [`Enforcement::Everywhere`].
    #[serde(default)]
    pub rollout: Rollout,
    pub service_account: Option<String>,
}

impl Policy {
    /// Whether audit asks it, which shows it each stored object as a creation.
    pub fn is_audited(&self) -> bool {
        self.rule().is_none()
            && Operation::Create.is_among(&self.matches.operations)
            && self.enforcement.actions(Point::Audit).next().is_some()
    }

    pub fn rule(&self) -> Option<&Rule> {
        match &self.source {
            Source::Rule(rule) => Some(rule),
            _ => None,
        }
    }

    /// Its rule, if it is a declarative mutator.
    pub fn edit(&self) -> Option<&Edit> {
        if let Rule::Edit(edit) = self.rule()? { Some(edit) } else { None }
    }

    pub fn expansion(&self) -> Option<&Expansion> {
        if let Rule::Expansion(expansion) = self.rule()? { Some(expansion) } else { None }
    }

    /// The strictest action that it has at `point`, in any namespace and at any time.
    pub fn strictest_action(&self, point: Point) -> Option<Action> {
        let overrides = self.rollout.action_overrides.iter().map(|entry| entry.action);
        Some(overrides.fold(self.enforcement.actions(point).next()?, Action::stricter))
    }

    pub fn principal(&self) -> Principal {
        Principal { owner: self.id.owner(), service_account: self.service_account.clone() }
    }
}

/// Each way in which the formats of policies differ in behaviour. A format has one constant of this type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Conventions {
    /// A match that lists no operations means CREATE and UPDATE. Otherwise it means all operations.
    pub judges_writes_by_default: bool,
    /// An object outside a request is shown as its CREATE, and a request that names no namespace is given its object's.
    /// Otherwise those fields are empty.
    pub completes_requests: bool,
    /// A request such as `exec` or `scale` is followed to the object that it acts on. Otherwise it is matched only by
    /// the kind that it carries, and a wildcard covers the kind Scale.
    pub follows_subresources: bool,
    /// The policy is skipped while the Deployment controller makes a ReplicaSet smaller.
    pub allows_scaling_down: bool,
    /// Violations that the stored object already has do not block scaling or deleting it.
    pub tolerates_existing_violations: bool,
    /// An error that the policy's code returns is shown as "the policy failed", and fails a case of `witgate verify`.
    /// Otherwise it is shown and counted like a violation.
    pub reports_errors_as_failures: bool,
    /// The policy leaves alone what the [`Exclusions`] name.
    pub obeys_exclusions: bool,
    /// On files: it also judges what Kubernetes' controllers would make of a workload, such as its Pods.
    pub judges_workload_children: bool,
    /// On files: a verdict that depends on a Namespace always needs that Namespace to be among the files.
    pub requires_namespace_file: bool,
    /// On an export: a policy that names no admission operations gets those of the exported installation.
    pub uses_installed_operations: bool,
    /// What a warning advises when the policy's operations leave out one of its kinds.
    #[serde(skip)]
    pub operations_advice: &'static str,
    /// How the API groups of the format's own kinds end. Its declarative mutators never change those objects.
    #[serde(skip)]
    pub configuration_group_suffix: Option<&'static str>,
}

impl Conventions {
    /// The conventions of WasmPolicies and ClusterWasmPolicies.
    pub const WITGATE: Self = Self {
        judges_writes_by_default: true,
        completes_requests: true,
        follows_subresources: true,
        allows_scaling_down: true,
        tolerates_existing_violations: true,
        reports_errors_as_failures: true,
        obeys_exclusions: false,
        judges_workload_children: true,
        requires_namespace_file: true,
        uses_installed_operations: false,
        operations_advice: "set spec.match.operations",
        configuration_group_suffix: None,
    };
}

/// The conventions in a recorded decision, which replicas and the CLI of release 0.1.0 also read and write.
/// That release has only `origin`. Its policies of the other format replay correctly with default conventions.
#[derive(Serialize, Deserialize)]
#[serde(tag = "origin")]
enum RecordedConventions {
    Witgate,
    #[serde(rename = "Gatekeeper")]
    Other {
        conventions: Option<Conventions>,
    },
}

fn write_conventions<S: Serializer>(conventions: &Conventions, to: S) -> Result<S::Ok, S::Error> {
    let other = RecordedConventions::Other { conventions: Some(*conventions) };
    let recorded = if *conventions == Conventions::WITGATE { RecordedConventions::Witgate } else { other };
    recorded.serialize(to)
}

fn read_conventions<'de, D: Deserializer<'de>>(from: D) -> Result<Conventions, D::Error> {
    Ok(match RecordedConventions::deserialize(from)? {
        RecordedConventions::Witgate => Conventions::WITGATE,
        RecordedConventions::Other { conventions } => conventions.unwrap_or_default(),
    })
}

/// Where a policy is evaluated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Point {
    Admission,
    Audit,
    /// From files, by `witgate test` and `verify`.
    Test,
}

/// What a violation leads to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Enforcement {
    Everywhere(Action),
    /// The policy is skipped at a point that has no action.
    Scoped(Vec<(Point, Action)>),
}

impl Enforcement {
    pub fn includes(&self, point: Point, action: Action) -> bool {
        match self {
            Self::Everywhere(everywhere) => *everywhere == action,
            Self::Scoped(scoped) => scoped.contains(&(point, action)),
        }
    }

    /// The actions at `point`, strictest first.
    pub fn actions(&self, point: Point) -> impl Iterator<Item = Action> {
        [Action::Deny, Action::Warn, Action::Dryrun].into_iter().filter(move |action| self.includes(point, *action))
    }
}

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

/// What the policies that [obey exclusions](Conventions::obeys_exclusions) leave alone.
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::resources::PolicySpec;

    #[test]
    fn a_recorded_policy_keeps_its_conventions_and_the_origin_of_the_first_release() {
        let spec: PolicySpec = serde_json::from_value(json!({"source": {"module": "m"}})).unwrap();
        let id = Id { kind: "ClusterWasmPolicy".to_owned(), namespace: None, name: "p".to_owned() };
        let mut policy = spec.to_model(id).unwrap();
        let other = Conventions { follows_subresources: true, ..Conventions::default() };
        for (conventions, origin) in [(Conventions::WITGATE, "Witgate"), (other, "Gatekeeper")] {
            policy.conventions = conventions;
            assert_eq!(json!(policy)["origin"], origin);
            assert_eq!(serde_json::from_str::<Policy>(&json!(policy).to_string()).unwrap(), policy);
        }
        let mut old = json!(policy);
        old.as_object_mut().unwrap().remove("conventions");
        assert_eq!(serde_json::from_value::<Policy>(old).unwrap().conventions, Conventions::default());
    }
}
