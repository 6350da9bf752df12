//! Tells a misspelt `apiVersion` or `kind` from that of an ordinary object. A policy with one would check nothing.

use super::{Format, Formats, Kind};
use crate::{GROUP, resources::InvalidSpec, schema::suggest};

/// Kinds that no other project has, whatever group they are given.
const UNMISTAKABLE: [&str; 5] =
    ["WasmPolicy", "ClusterWasmPolicy", "WasmTemplate", "ClusterWasmTemplate", "PolicyWaiver"];

impl Formats {
    /// Refuses a type that was meant as one of the known kinds, and is not.
    pub fn check_type(&self, api_version: &str, kind: &str) -> Result<(), InvalidSpec> {
        let (group, version) = api_version.split_once('/').unwrap_or((api_version, ""));
        let same_name = self.kinds().find(|known| !known.name.is_empty() && known.name.eq_ignore_ascii_case(kind));
        let expected = |Kind { group, recommended, .. }: &Kind| {
            Err(InvalidSpec::new("apiVersion", format!("expected {group}/{recommended} for {kind}")))
        };
        let in_group = self.kinds().filter(|known| known.group == group);
        if let Some(first) = in_group.clone().next() {
            if version.is_empty() || group == GROUP && version != first.recommended {
                return expected(first);
            }
            if let Some(known) = in_group.clone().find(|known| known.is(group, kind)) {
                return check_version(known, version, kind);
            }
            let names: Vec<_> = in_group.map(|known| known.name).collect();
            // Other projects may have kinds in the same group.
            if !self.owns_group(group) && misspelling_of(kind, &names).is_none() {
                return Ok(());
            }
            return match same_name {
                Some(meant) if meant.group != group => expected(meant),
                _ => Err(InvalidSpec::new("kind", format!("unknown kind{}", suggest(kind, names)))),
            };
        }
        // A group without a dot is built in, and has none of these kinds. A kubeconfig is a `v1` Config.
        let is_built_in = !group.contains('.') && kind != "Config";
        let is_unmistakable = || UNMISTAKABLE.iter().any(|name| name.eq_ignore_ascii_case(kind));
        let names_a_project = || {
            let mut keywords = self.iter().map(Format::keyword).chain(["witgate"]);
            keywords.any(|keyword| group.to_ascii_lowercase().contains(keyword))
        };
        let near_group = || self.kinds().find(|known| misspelling_of(group, &[known.group]).is_some());
        match same_name.filter(|_| is_built_in || is_unmistakable() || names_a_project()).or_else(near_group) {
            Some(meant) => expected(meant),
            None if self.owns_group(group) => {
                let groups = self.kinds().map(|known| known.group);
                Err(InvalidSpec::new("apiVersion", format!("unknown group{}", suggest(group, groups))))
            }
            None => Ok(()),
        }
    }
}

fn check_version(Kind { group, versions, .. }: &Kind, version: &str, kind: &str) -> Result<(), InvalidSpec> {
    if versions.is_empty() || versions.contains(&version) {
        return Ok(());
    }
    let problem = format!("expected {group}/{}; no cluster serves {kind} in {version}", versions.join(" or "));
    Err(InvalidSpec::new("apiVersion", problem))
}

/// The known word that `word` differs from only in case or by a typing error.
pub fn misspelling_of<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let is_near = |candidate: &&str| {
        let edits = if candidate.len() < 8 { 1 } else { 2 };
        candidate.len().abs_diff(word.len()) <= edits
            && strsim::osa_distance(&candidate.to_ascii_lowercase(), &word.to_ascii_lowercase()) <= edits
    };
    known.iter().copied().find(is_near).filter(|_| !known.contains(&word))
}
