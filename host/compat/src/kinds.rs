//! Tells a misspelt `apiVersion` or `kind` from that of an ordinary object. A policy with one would judge nothing.

use witgate_api::{
    GROUP,
    resources::{InvalidSpec, KINDS},
    schema::suggest,
};

use crate::{
    CONFIG_GROUP, CONSTRAINTS_GROUP, EXPANSION_GROUP, EXTERNAL_DATA_GROUP, MUTATIONS_GROUP, STATUS_GROUP,
    SYNC_SET_GROUP, TEMPLATES_GROUP, crd, mutator, nco,
};

struct Family {
    group: &'static str,
    /// The one to suggest.
    version: &'static str,
    /// Empty where any kind will do.
    kinds: &'static [&'static str],
}

const fn family(group: &'static str, version: &'static str, kinds: &'static [&'static str]) -> Family {
    Family { group, version, kinds }
}

const FAMILIES: [Family; 14] = [
    family(GROUP, "v1alpha1", &KINDS),
    family(TEMPLATES_GROUP, "v1", &["ConstraintTemplate"]),
    family(CONSTRAINTS_GROUP, "v1beta1", &[]),
    family(MUTATIONS_GROUP, "v1", &mutator::KINDS),
    family(EXPANSION_GROUP, "v1beta1", &["ExpansionTemplate"]),
    family(CONFIG_GROUP, "v1alpha1", &["Config"]),
    family(SYNC_SET_GROUP, "v1alpha1", &["SyncSet"]),
    family(EXTERNAL_DATA_GROUP, "v1beta1", &["Provider"]),
    family(STATUS_GROUP, "v1beta1", &[]),
    family("connection.gatekeeper.sh", "v1alpha1", &[]),
    family("gvkmanifest.gatekeeper.sh", "v1alpha1", &[]),
    family("operator.gatekeeper.sh", "v1alpha1", &[]),
    family("test.gatekeeper.sh", "v1alpha1", &[]),
    family(nco::GROUP, nco::VERSION, &["NamespaceConfig", "GroupConfig", "UserConfig"]),
];

/// Kinds that no other project has, whatever group they are given.
const UNMISTAKABLE: [&str; 5] =
    ["WasmPolicy", "ClusterWasmPolicy", "WasmTemplate", "ClusterWasmTemplate", "PolicyWaiver"];
const PRODUCTS: [&str; 3] = ["witgate", "gatekeeper", "redhatcop"];

/// The versions in which a cluster serves one of Gatekeeper's or namespace-configuration-operator's kinds, the stored
/// one first. Empty for any other kind.
pub fn served_versions(group: &str, kind: &str) -> &'static [&'static str] {
    match (group, kind) {
        (MUTATIONS_GROUP, "AssignImage") | (CONFIG_GROUP | SYNC_SET_GROUP, _) => &["v1alpha1"],
        (TEMPLATES_GROUP | MUTATIONS_GROUP, _) => &["v1", "v1beta1", "v1alpha1"],
        (CONSTRAINTS_GROUP, _) => &crd::VERSIONS,
        (EXPANSION_GROUP, _) => &["v1alpha1", "v1beta1"],
        (EXTERNAL_DATA_GROUP, _) => &["v1beta1", "v1alpha1"],
        _ if nco::Kind::of(group, kind).is_some() => &[nco::VERSION],
        _ => &[],
    }
}

fn check_version(group: &str, version: &str, kind: &str) -> Result<(), InvalidSpec> {
    let served = served_versions(group, kind);
    if served.is_empty() || served.contains(&version) {
        return Ok(());
    }
    let problem = format!("expected {group}/{}; no cluster serves {kind} in {version}", served.join(" or "));
    Err(InvalidSpec::new("apiVersion", problem))
}

/// Refuses a type that was meant as one of witgate's, Gatekeeper's or namespace-configuration-operator's, and is not.
pub fn check_type(api_version: &str, kind: &str) -> Result<(), InvalidSpec> {
    let (group, version) = api_version.split_once('/').unwrap_or((api_version, ""));
    let is_kind = |own: &&str| own.eq_ignore_ascii_case(kind);
    let home = FAMILIES.iter().find(|family| family.kinds.iter().any(is_kind));
    let expected = |Family { group, version, .. }: &Family| {
        Err(InvalidSpec::new("apiVersion", format!("expected {group}/{version} for {kind}")))
    };
    if let Some(family) = FAMILIES.iter().find(|family| family.group == group) {
        // Other operators' kinds share that group.
        let is_foreign = || group == nco::GROUP && misspelling_of(kind, family.kinds).is_none();
        return match home {
            _ if version.is_empty() || group == GROUP && version != family.version => expected(family),
            _ if family.kinds.is_empty() || family.kinds.contains(&kind) || is_foreign() => {
                check_version(group, version, kind)
            }
            Some(home) if home.group != group => expected(home),
            _ => Err(InvalidSpec::new("kind", format!("unknown kind{}", suggest(kind, family.kinds.iter().copied())))),
        };
    }
    // A group without a dot is built in, and has none of these kinds. A kubeconfig is a `v1` Config.
    let is_built_in = !group.contains('.') && kind != "Config";
    let names_a_product = || PRODUCTS.iter().any(|product| group.to_ascii_lowercase().contains(product));
    let near = || FAMILIES.iter().find(|family| misspelling_of(group, &[family.group]).is_some());
    match home.filter(|_| is_built_in || UNMISTAKABLE.iter().any(is_kind) || names_a_product()).or_else(near) {
        Some(family) => expected(family),
        None if group.ends_with(".gatekeeper.sh") => {
            let groups = FAMILIES.iter().map(|family| family.group);
            Err(InvalidSpec::new("apiVersion", format!("unknown group{}", suggest(group, groups))))
        }
        None => Ok(()),
    }
}

/// The known word that `word` differs from only in case or by a slip of the hand.
pub(crate) fn misspelling_of<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let is_near = |own: &&str| {
        let slips = if own.len() < 8 { 1 } else { 2 };
        own.len().abs_diff(word.len()) <= slips
            && strsim::osa_distance(&own.to_ascii_lowercase(), &word.to_ascii_lowercase()) <= slips
    };
    known.iter().copied().find(is_near).filter(|_| !known.contains(&word))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checked(written: &str) -> Result<(), String> {
        let (api_version, kind) = written.split_once(' ').unwrap();
        check_type(api_version, kind).map_err(|fault| fault.to_string())
    }

    #[test]
    fn a_misspelt_type_is_refused_with_the_one_that_was_meant() {
        let cases = [
            ("witgate.dev/v1alpha1 Wasmpolicy", "did you mean \"WasmPolicy\""),
            ("witgate.dev/v1 WasmPolicy", "expected witgate.dev/v1alpha1"),
            ("witgate.dev WasmPolicy", "expected witgate.dev/v1alpha1"),
            ("example.com/v1 wasmpolicy", "expected witgate.dev/v1alpha1"),
            ("Witgate.dev/v1alpha1 WasmPolcy", "expected witgate.dev/v1alpha1"),
            ("templates.gatekeeper.sh/v1 ConstraintTemplates", "did you mean \"ConstraintTemplate\""),
            ("templates.gatekeeper.sh/v1 ExpansionTemplate", "expected expansion.gatekeeper.sh/v1beta1"),
            ("gatekeeper.sh/v1 ConstraintTemplate", "expected templates.gatekeeper.sh/v1"),
            ("constraints.gatekeeper.io/v1beta1 Any", "expected constraints.gatekeeper.sh/v1beta1"),
            ("gatekeeper.sh/v1 Assign", "expected mutations.gatekeeper.sh/v1"),
            ("v1 AssignMetadata", "expected mutations.gatekeeper.sh/v1"),
            ("mutations.gatekeeper.sh/v1 AssignImage", "expected mutations.gatekeeper.sh/v1alpha1; no cluster serves"),
            ("config.gatekeeper.sh/v1 Config", "expected config.gatekeeper.sh/v1alpha1; no cluster serves"),
            ("redhatcop.redhat.io/v1 UserConfig", "expected redhatcop.redhat.io/v1alpha1; no cluster serves"),
            ("policy.gatekeeper.sh/v1 Any", "unknown group"),
            ("redhatcop.redhat.io/v1alpha1 NamespaceConfg", "did you mean \"NamespaceConfig\""),
            ("redhat-cop.redhat.io/v1alpha1 UserConfig", "expected redhatcop.redhat.io/v1alpha1"),
        ];
        for (written, reason) in cases {
            assert!(checked(written).is_err_and(|fault| fault.contains(reason)), "{written}: {:?}", checked(written));
        }
    }

    #[test]
    fn other_projects_kinds_pass() {
        let others = "v1 Pod,v1 Config,pkg.crossplane.io/v1 Provider,example.com/v1 UserConfig,\
            kubermatic.k8c.io/v1 ConstraintTemplate,\
            redhatcop.redhat.io/v1alpha1 GroupSync,operator.gatekeeper.sh/v1alpha1 Gatekeeper,\
            constraints.gatekeeper.sh/v1beta1 Provider,mutations.gatekeeper.sh/v1beta1 Assign";
        for written in others.split(',') {
            assert_eq!(checked(written), Ok(()), "{written}");
        }
    }
}
