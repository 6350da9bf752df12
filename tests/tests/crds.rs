//! The chart's CRDs are generated from the Rust types.

use std::{collections::BTreeMap, env, fs, path::PathBuf};

use kube::ResourceExt;
use witgate_tests::{documents, repository};

const REFRESH: &str = "BLESS=1 cargo test -p witgate-tests --test crds";

/// Deleting a CRD deletes every object of its kind, so no uninstall or prune may.
const KEEP: [(&str, &str); 2] =
    [("helm.sh/resource-policy", "keep"), ("argocd.argoproj.io/sync-options", "Delete=false,Prune=false")];

#[test]
fn the_charts_crds_match_the_rust_types() {
    let dir = repository().join("charts/witgate/files/crds");
    let mut wanted = BTreeMap::<PathBuf, String>::new();
    for mut crd in witgate_api::resources::crds() {
        crd.annotations_mut().extend(KEEP.map(|(key, value)| (key.to_owned(), value.to_owned())));
        let mut crd = serde_json::to_value(crd).unwrap();
        crd.sort_all_objects();
        drop_empty_lists(&mut crd["spec"]["names"]);
        drop_empty_lists(&mut crd["spec"]["versions"][0]);
        let yaml = format!("# Generated from host/api by: {REFRESH}\n{}", serde_saphyr::to_string(&crd).unwrap());
        assert_eq!(documents(&yaml), [crd.clone()]);
        wanted.insert(dir.join(format!("{}.yaml", crd["spec"]["names"]["plural"].as_str().unwrap())), yaml);
    }

    let files = || fs::read_dir(&dir).unwrap().map(|entry| entry.unwrap().path());
    if env::var_os("BLESS").is_some() {
        files().for_each(|path| fs::remove_file(path).unwrap());
        wanted.iter().for_each(|(path, yaml)| fs::write(path, yaml).unwrap());
    }
    assert_eq!(files().count(), wanted.len(), "the chart has other CRDs than host/api; run: {REFRESH}");
    for (path, yaml) in wanted {
        assert!(fs::read_to_string(&path).is_ok_and(|found| found == yaml), "{path:?} is stale; run: {REFRESH}");
    }
}

/// The API server drops them, which a GitOps tool would show as a difference for ever.
fn drop_empty_lists(object: &mut serde_json::Value) {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.as_array().is_some_and(Vec::is_empty));
    }
}
