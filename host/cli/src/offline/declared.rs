//! Sorts manifests into policies, templates and waivers, in the model's terms. No code is loaded here.

use std::collections::{HashMap, HashSet};

use witgate_api::{
    GROUP,
    format::{Formats, Invalid, Meaning, Role, Translation},
    model::{Policy, Template},
    resources::{ClusterWasmPolicy, ClusterWasmTemplate, InvalidSpec, PolicyWaiver, WasmPolicy, WasmTemplate},
    schema::decode_resource,
};
use witgate_evaluate::Waiver;
use witgate_manifest::{Error, Manifest};

/// Of witgate's own kinds, those that are read here.
const RUNNABLE: [&str; 5] = ["WasmPolicy", "ClusterWasmPolicy", "WasmTemplate", "ClusterWasmTemplate", "PolicyWaiver"];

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
    /// Unless the verb `renders`, the objects of a format's template kinds are only objects to judge.
    pub(super) fn sort(manifests: &'a [Manifest], formats: &Formats, renders: bool) -> anyhow::Result<Self> {
        let is_template = |manifest: &Manifest| formats.role(manifest.group(), manifest.kind()) == Some(Role::Template);
        let declares = |manifest: &&Manifest| match formats.is_configuration(manifest.group()) {
            true => manifest.kind() != "Suite",
            false => renders && is_template(manifest),
        };
        let mut declared = Self::default();
        let mut current = declared.latest(manifests, declares);
        current.retain(|manifest| declares(manifest) || !is_template(manifest));
        let objects: Vec<_> = current.iter().map(|manifest| &manifest.value).collect();
        for Translation { object, result } in formats.iter().flat_map(|format| format.translate(&objects)) {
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
        for manifest in current.into_iter().filter(|manifest| manifest.group() == GROUP) {
            declared.add(manifest).map_err(|faults| manifest.site.invalid(faults))?;
        }
        // In the order of the files, in which they are rendered.
        declared.policies.sort_by_key(|declaration| std::ptr::from_ref(declaration.manifest));
        declared.templates.sort_by_key(|declaration| std::ptr::from_ref(declaration.manifest));
        Ok(declared)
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

    fn add(&mut self, manifest: &'a Manifest) -> Result<(), Vec<InvalidSpec>> {
        let value = || manifest.value.unpacked().into_owned();
        let one = |fault| vec![fault];
        if RUNNABLE.contains(&manifest.kind()) && manifest.name().is_empty() {
            return Err(one(InvalidSpec::new("metadata.name", "is required")));
        }
        let mut policy = |model| self.policies.push(Declaration { model, manifest, code: manifest });
        let mut template = |model| self.templates.push(Declaration { model, manifest, code: manifest });
        match manifest.kind() {
            "WasmPolicy" => policy(decode_resource::<WasmPolicy>(value())?.to_model().map_err(one)?),
            "ClusterWasmPolicy" => {
                policy(decode_resource::<ClusterWasmPolicy>(value())?.to_model().map_err(one)?);
            }
            "WasmTemplate" => template(decode_resource::<WasmTemplate>(value())?.to_model().map_err(one)?),
            "ClusterWasmTemplate" => {
                template(decode_resource::<ClusterWasmTemplate>(value())?.to_model().map_err(one)?);
            }
            "PolicyWaiver" => {
                self.waivers.push(Waiver::new(&decode_resource::<PolicyWaiver>(value())?).map_err(one)?);
            }
            _ => {}
        }
        Ok(())
    }
}
