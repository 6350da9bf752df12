//! What narrows policies in a cluster, beside their own match: the formats' configuration, and an export's settings.

use witgate_api::model::{Policy, Settings};
use witgate_evaluate::{Gap, Glob, SyncedData, SyncedKind, TenantRules};
use witgate_manifest::{Error, Manifest};

use super::{Export, Index};
use crate::formats::{FORMATS, FormatOptions};

pub(crate) struct Installed {
    pub(crate) export: Option<Export>,
    pub(super) settings: Settings,
    unsynced: Vec<Glob>,
}

impl Installed {
    pub(crate) fn new(objects: &[Manifest], export: Option<Export>) -> Result<Self, Error> {
        let values: Vec<_> = objects.iter().map(|object| &object.value).collect();
        let mut settings = Settings::default();
        for format in FORMATS.iter() {
            settings.add(&format.settings(&values).map_err(|(index, faults)| objects[index].site.invalid(faults))?);
        }
        Ok(Self { export, unsynced: Glob::list(&settings.unsynced_namespaces), settings })
    }

    /// How many of the objects are the export's.
    pub(crate) fn exported(&self) -> usize {
        self.export.as_ref().map_or(0, |export| export.size)
    }

    pub(super) fn narrow_options(&self, mut options: FormatOptions) -> FormatOptions {
        options.gatekeeper.no_cel |=
            self.export.as_ref().is_some_and(|export| !export.index.installation.gatekeeper_cel);
        options
    }

    pub(super) fn tenant_rules(&self) -> TenantRules {
        let Some(installation) = self.export.as_ref().map(|export| &export.index.installation) else {
            return TenantRules::default();
        };
        TenantRules { kinds: installation.tenant_kinds.clone(), ..TenantRules::installed_in(&installation.namespace) }
    }

    /// Keeps from `policy` the requests that the API server does not send.
    pub(super) fn narrow(&self, policy: &mut Policy) {
        let Some(installation) = self.export.as_ref().map(|export| &export.index.installation) else { return };
        policy.matches.excluded_namespaces.extend_from_slice(&installation.exempt_namespaces);
        if policy.conventions.uses_installed_operations
            && policy.rule().is_none()
            && policy.admission_operations.is_empty()
        {
            policy.admission_operations.clone_from(&installation.constraint_operations);
        }
    }

    /// Whether `data.inventory` holds `object`. Without an export, the files are taken for what is synced.
    pub(crate) fn syncs(&self, object: &Manifest) -> bool {
        let is_namespace = object.api_version() == "v1" && object.kind() == "Namespace";
        let namespace = if is_namespace { object.name() } else { object.namespace().unwrap_or_default() };
        let mut synced = self.settings.synced.iter();
        (self.export.is_none()
            || synced.any(|own| own.kind == object.kind() && own.api_version() == object.api_version()))
            && !self.unsynced.iter().any(|glob| glob.matches(namespace))
    }

    pub(crate) fn fill(&self, inventory: &SyncedData, objects: &[Manifest]) {
        objects.iter().filter(|object| self.syncs(object)).for_each(|object| inventory.put(&object.value.unpacked()));
        let Some(Export { index, .. }) = &self.export else { return };
        let declared = self.settings.synced.iter().map(|own| {
            let flag = Index::flag_for(&own.group, &own.kind, !index.namespaces.is_empty());
            let lacking =
                || Gap::Unreadable(format!("the export does not hold every {}; export with {flag}", own.kind));
            let gap = (!index.holds(&own.group, &own.kind, None)).then(lacking);
            SyncedKind { api_version: own.api_version(), kind: own.kind.clone(), gap }
        });
        inventory.declare(declared.collect());
    }
}
