//! Sorts manifests into policies, templates and waivers, in the model's terms. No code is loaded here.

use std::collections::{HashMap, HashSet};

use witgate_api::{
    GROUP,
    format::{Formats, Invalid, Meaning, Role, Translation},
    model::{Id, Policy, Template},
    resources::{ClusterWasmPolicy, ClusterWasmTemplate, InvalidSpec, PolicyWaiver, WasmPolicy, WasmTemplate},
    schema::decode_resource,
};
use witgate_evaluate::Waiver;
use witgate_manifest::{Error, Manifest};

use super::Purpose;

/// A model, the manifest that it came from, and the one that holds its code.
pub(super) struct Declaration<'a, T> {
    pub(super) model: T,
    pub(super) manifest: &'a Manifest,
    pub(super) code: &'a Manifest,
}

#[derive(Default)]
pub(super) struct Declared<'a> {
    pub(super) policies: Vec<Declaration<'a, Policy>>,
    pub(super) templates: Vec<Declaration<'a, Template>>,
    pub(super) waivers: Vec<Waiver>,
    /// Code that must load even if no policy uses it.
    pub(super) code: Vec<Declaration<'a, Policy>>,
    pub(super) warnings: Vec<Error>,
}

/// Values that a ConstraintTemplate's or a component's schema does not allow.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(crate) struct BreaksSchema(pub(crate) Error);

impl<'a> Declared<'a> {
    pub(super) fn new(manifests: &'a [Manifest], formats: &Formats, purpose: Purpose) -> anyhow::Result<Self> {
        let has_role = |manifest: &Manifest, role| formats.role(manifest.group(), manifest.kind()) == Some(role);
        let declares = |manifest: &&Manifest| {
            if formats.is_configuration(manifest.group(), manifest.kind()) {
                manifest.kind() != "Suite"
            } else {
                purpose == Purpose::Render && has_role(manifest, Role::Template)
            }
        };
        let mut declared = Self::default();
        let mut current = declared.latest(manifests, declares);
        current.retain(|manifest| declares(manifest) || !has_role(manifest, Role::Template));
        let objects: Vec<_> = current.iter().map(|manifest| &manifest.value).collect();
        let mut translations: Vec<_> = formats.iter().flat_map(|format| format.translate(&objects)).collect();
        for (index, manifest) in current.iter().enumerate().filter(|(_, manifest)| manifest.group() == GROUP) {
            let result = match formats.role(GROUP, manifest.kind()) {
                Some(Role::Policy) => named(manifest).and_then(read_policy).map(|model| Meaning::Policy(model, index)),
                Some(Role::Template) => {
                    named(manifest).and_then(read_template).map(|model| Meaning::Template(model, Vec::new()))
                }
                _ => continue,
            };
            translations.push(Translation { object: index, result: result.map_err(Invalid::from) });
        }
        // An error in what policies rest on comes first, since it causes others. The rest keeps the order of the files.
        translations.sort_by_key(|Translation { object, result }| {
            (result.is_ok() || !has_role(current[*object], Role::Support), *object)
        });
        for Translation { object, result } in translations {
            let manifest = current[object];
            match result {
                Ok(Meaning::Policy(model, code)) => {
                    declared.policies.push(Declaration { model, manifest, code: current[code] })
                }
                Ok(Meaning::Code(model)) => declared.code.push(Declaration { model, manifest, code: manifest }),
                Ok(Meaning::Template(model, warnings)) => {
                    declared.templates.push(Declaration { model, manifest, code: manifest });
                    declared.warnings.extend(warnings.into_iter().map(|warning| manifest.site.invalid([warning])));
                }
                Err(Invalid { faults, breaks_schema: true }) => {
                    return Err(BreaksSchema(manifest.site.invalid(faults)).into());
                }
                Err(Invalid { faults, .. }) => return Err(manifest.site.invalid(faults).into()),
            }
        }
        for manifest in current.into_iter().filter(|object| object.group() == GROUP && object.kind() == "PolicyWaiver")
        {
            let waiver = named(manifest).and_then(|manifest| read::<PolicyWaiver, _>(manifest, Waiver::new));
            declared.waivers.push(waiver.map_err(|faults| manifest.site.invalid(faults))?);
        }
        Ok(declared)
    }

    /// The manifest of each policy and template.
    pub(super) fn manifests(&self) -> HashMap<Id, Manifest> {
        let policies = self.policies.iter().map(|policy| (policy.model.id.clone(), policy.manifest.clone()));
        let templates = self.templates.iter().map(|template| (template.model.id.clone(), template.manifest.clone()));
        policies.chain(templates).collect()
    }

    /// Of two definitions of one thing the later counts, as it would in `kubectl apply`.
    fn latest(&mut self, manifests: &'a [Manifest], declares: impl Fn(&&Manifest) -> bool) -> Vec<&'a Manifest> {
        let mut seen: HashMap<_, &Manifest> = HashMap::new();
        let mut replaced = HashSet::new();
        for manifest in manifests.iter().filter(declares) {
            let identity =
                (manifest.group(), manifest.kind(), manifest.namespace().unwrap_or("default"), manifest.name());
            let Some(earlier) = seen.insert(identity, manifest) else { continue };
            replaced.insert(std::ptr::from_ref(earlier));
            if earlier.value != manifest.value {
                let cause = format!("this replaces the {} of the same name at {}", earlier.kind(), earlier.site);
                self.warnings.push(manifest.site.error("metadata.name", cause));
            }
        }
        manifests.iter().filter(|manifest| !replaced.contains(&std::ptr::from_ref(*manifest))).collect()
    }
}

fn named(manifest: &Manifest) -> Result<&Manifest, Vec<InvalidSpec>> {
    if manifest.name().is_empty() { Err(vec![InvalidSpec::new("metadata.name", "is required")]) } else { Ok(manifest) }
}

fn read_policy(manifest: &Manifest) -> Result<Policy, Vec<InvalidSpec>> {
    match manifest.kind() {
        "WasmPolicy" => read(manifest, WasmPolicy::to_model),
        _ => read(manifest, ClusterWasmPolicy::to_model),
    }
}

pub(crate) fn read_template(manifest: &Manifest) -> Result<Template, Vec<InvalidSpec>> {
    match manifest.kind() {
        "WasmTemplate" => read(manifest, WasmTemplate::to_model),
        _ => read(manifest, ClusterWasmTemplate::to_model),
    }
}

fn read<K: schemars::JsonSchema + serde::de::DeserializeOwned + 'static, T>(
    manifest: &Manifest,
    to_model: impl Fn(&K) -> Result<T, InvalidSpec>,
) -> Result<T, Vec<InvalidSpec>> {
    to_model(&decode_resource(manifest.value.unpacked().into_owned())?).map_err(|fault| vec![fault])
}
