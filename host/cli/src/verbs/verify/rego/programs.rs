//! Which modules are compiled together.
//!
//! Either all are, as for `opa test`. Or each folder is a program of its own, and takes each package that it needs from
//! the nearest folders that have it. So many folders can reuse a package's name, and many can share a library.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use itertools::Itertools;
use rayon::prelude::*;
use witgate_limits::Limits;
use witgate_manifest::{Error, File};
use witgate_sandbox::{
    Engine,
    rego_tests::{Outline, RegoTester},
};

use super::files::{Files, Folder, ModuleFile};

pub(super) struct Module<'a> {
    pub(super) source: &'a ModuleFile,
    /// A fault matters only to the programs that have the module.
    pub(super) file: Result<Arc<File>, Error>,
    pub(super) outline: Outline,
    pub(super) has_tests_to_run: bool,
}

pub(super) struct Modules<'a> {
    pub(super) all: Vec<Module<'a>>,
    /// The positions of each package's modules.
    packages: BTreeMap<Vec<String>, Vec<usize>>,
    /// The folders with tests, each with the [families](Module::family) of those tests.
    tested_folders: BTreeMap<&'a [String], BTreeSet<String>>,
}

pub(super) struct Program<'a> {
    /// None if it has all modules.
    pub(super) folder: Option<&'a Folder>,
    /// The modules whose tests it runs.
    pub(super) own: Vec<usize>,
}

/// How much of a package a folder takes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    Nearest,
    Everywhere,
}

impl Module<'_> {
    /// The first name of its package, which is the same for `a`, `a.b` and `a_test`.
    fn family(&self) -> &str {
        self.outline.package_path.first().map_or("", |name| name.trim_end_matches("_test"))
    }
}

impl<'a> Modules<'a> {
    pub(super) fn read(files: &'a Files, engine: &Engine, limits: &Limits) -> Self {
        let read = |idle: &mut Option<RegoTester>, source: &'a ModuleFile| {
            let outline_of = |file: Arc<File>| {
                let fault = |error| file.error_in_text((0, 0), error);
                let mut tester = idle.take().map_or_else(|| RegoTester::new(engine), Ok).map_err(fault)?;
                let outline = tester.outline_of(file.text()).map_err(fault)?;
                *idle = Some(tester);
                Ok((file, outline))
            };
            let (file, outline) = match source.found.read(limits).and_then(outline_of) {
                Ok((file, outline)) => (Ok(file), outline),
                Err(error) => {
                    (Err(error), Outline { package_path: Vec::new(), mentions: Vec::new(), has_tests: false })
                }
            };
            let has_tests_to_run = source.is_selected && (outline.has_tests || source.is_test_file());
            Module { source, file, outline, has_tests_to_run }
        };
        // An instance costs about as much as the outlines of this many small files.
        let all: Vec<_> = files.modules.par_iter().with_min_len(32).map_init(|| None, read).collect();
        let mut packages = BTreeMap::<_, Vec<_>>::new();
        for (index, module) in all.iter().enumerate().filter(|(_, module)| !module.outline.package_path.is_empty()) {
            packages.entry(module.outline.package_path.clone()).or_default().push(index);
        }
        let mut tested_folders = BTreeMap::<_, BTreeSet<_>>::new();
        for module in all.iter().filter(|module| module.has_tests_to_run) {
            tested_folders.entry(&module.source.folder[..]).or_default().insert(module.family().to_owned());
        }
        Self { all, packages, tested_folders }
    }

    /// For coverage, a folder without tests is compiled too, since its lines count.
    pub(super) fn programs(&self, is_by_folder: bool, covers: bool) -> Vec<Program<'a>> {
        if !is_by_folder {
            return vec![Program { folder: None, own: (0..self.all.len()).collect() }];
        }
        let mut folders = BTreeMap::<_, Vec<_>>::new();
        for (index, &Module { source, .. }) in self.all.iter().enumerate() {
            if source.is_selected && (covers || self.tested_folders.contains_key(&source.folder[..])) {
                folders.entry(&source.folder).or_default().push(index);
            }
        }
        folders.into_iter().map(|(folder, own)| Program { folder: Some(folder), own }).collect()
    }

    /// The program's own modules, and then all that they need.
    pub(super) fn needed_by(&self, program: &Program, reach: Reach) -> Vec<usize> {
        let mut needed = program.own.clone();
        let Some(folder) = program.folder else { return needed };
        let mut taken: BTreeSet<_> = needed.iter().copied().collect();
        let mut asked = BTreeSet::new();
        let mut next = 0;
        while let Some(Module { outline, .. }) = needed.get(next).map(|&index| &self.all[index]) {
            let own = self.packages.get_key_value(&outline.package_path).map(|package| (package, false));
            let mentioned = outline.mentions.iter().flat_map(|mention| self.packages_at(mention));
            for ((package, modules), is_mentioned) in own.into_iter().chain(mentioned.map(|package| (package, true))) {
                if asked.insert((package, is_mentioned)) {
                    let found = if reach == Reach::Nearest {
                        self.nearest(modules, folder, is_mentioned)
                    } else {
                        modules.clone()
                    };
                    needed.extend(found.into_iter().filter(|&index| taken.insert(index)));
                }
            }
            next += 1;
        }
        needed
    }

    /// The packages that `path` leads into, and those below it.
    fn packages_at<'s>(&'s self, path: &'s [String]) -> impl Iterator<Item = (&'s Vec<String>, &'s Vec<usize>)> {
        let above = (1..path.len()).filter_map(|length| self.packages.get_key_value(&path[..length]));
        above.chain(self.packages.range(path.to_vec()..).take_while(|(package, _)| package.starts_with(path)))
    }

    /// Those of a package's `modules` that share the most directories with `folder`.
    fn nearest(&self, modules: &[usize], folder: &Folder, is_mentioned: bool) -> Vec<usize> {
        let source = |index: &usize| self.all[*index].source;
        let (tests, code): (Vec<_>, Vec<_>) = modules.iter().partition(|index| source(index).is_test_file());
        // A package that has only test files is a test's own, unless something names it for its helpers.
        let candidates = if code.is_empty() && is_mentioned { tests } else { code };
        let shared = |index: &usize| source(index).folder.iter().zip(folder).take_while(|(a, b)| a == b).count();
        let mut nearest = candidates.into_iter().max_set_by_key(shared);
        if nearest.iter().any(|index| source(index).folder == *folder) {
            nearest.retain(|index| {
                source(index).folder == *folder || !self.tested_folders.contains_key(&source(index).folder[..])
            });
        }
        // A library in or below another policy's folder is that policy's own, and so the last choice.
        let is_private = |index: &usize| {
            let (module, theirs) = (&self.all[*index], &source(index).folder);
            let mut tested =
                (shared(index) + 1..=theirs.len()).filter_map(|length| self.tested_folders.get(&theirs[..length]));
            tested.any(|families| !families.contains(module.family()))
        };
        let nearest = nearest.into_iter().min_set_by_key(is_private);
        // Folders may each have a copy of one library.
        nearest.into_iter().unique_by(|&index| self.all[index].file.as_ref().ok().map(|file| file.text())).collect()
    }

    /// A package for which more than one folder has tests.
    pub(super) fn reused_package(&self) -> Option<String> {
        let is_reused = |modules: &Vec<usize>| {
            let tested = modules.iter().map(|&index| &self.all[index]).filter(|module| module.has_tests_to_run);
            !tested.map(|module| &module.source.folder).all_equal()
        };
        self.packages.iter().find(|(_, modules)| is_reused(modules)).map(|(package, _)| package.join("."))
    }
}
