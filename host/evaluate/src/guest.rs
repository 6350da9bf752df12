//! From a component's bytes or a source's text to a guest that is known to load.

use std::{
    fmt::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use itertools::Itertools;
use serde_json::Value;
use sha2::{Digest, Sha256};
use witgate_api::{
    model::{Id, Language, Owner, Principal, Program, SourceFile},
    resources::InvalidSpec,
    schema,
};
use witgate_limits::Limit;
use witgate_sandbox::{Analysis, Component, Description, Diagnostic, Effort, File, GuestKind, Source};
use witgate_semantics::names::quoted;

use crate::{Evaluator, Failure, evaluator::Meter, schedule::Work};

/// Code with its parameters and its rights: what policies and templates have in common.
pub(crate) struct Guest {
    pub(crate) principal: Principal,
    pub(crate) parameters: String,
    /// Inline, or from its module. It runs in place of the module.
    pub(crate) checked: Option<Arc<CheckedSource>>,
    /// The file that its code came from. None for inline source.
    pub(crate) module: Option<Arc<Component>>,
    /// What its calls fail with if it has neither a source nor a module.
    pub(crate) missing_cause: String,
    pub(crate) token: Token,
    /// None for a guest that never runs.
    pub(crate) meter: Option<Arc<Meter>>,
    is_slow: AtomicBool,
}

/// Names a guest inside warm engine instances, which unload its program once the token is gone.
pub(crate) type Token = Arc<()>;

/// A source that its engine has accepted.
pub(crate) struct CheckedSource {
    pub(crate) language: Language,
    pub(crate) source: Source,
    pub(crate) digest: String,
    /// The apiVersions and kinds that it reads in `data.inventory`. A part that is computed is empty.
    pub(crate) inventory_kinds: Vec<(String, String)>,
    pub(crate) looks_up: bool,
    pub(crate) validates: bool,
    pub(crate) mutates: bool,
    pub(crate) claims: bool,
    pub(crate) warnings: Vec<String>,
}

impl CheckedSource {
    pub(crate) fn reads_inventory(&self) -> bool {
        !self.inventory_kinds.is_empty()
    }
}

impl Guest {
    /// A guest without code, whose every call fails with `cause`.
    pub(crate) fn missing(principal: Principal, cause: String) -> Self {
        Self {
            principal,
            parameters: String::new(),
            checked: None,
            module: None,
            missing_cause: cause,
            token: Token::default(),
            meter: None,
            is_slow: AtomicBool::new(false),
        }
    }

    pub(crate) fn digest(&self) -> &str {
        let of_source = || self.checked.as_ref().map(|checked| checked.digest.as_str());
        self.module.as_deref().map(Component::digest).or_else(of_source).unwrap_or_default()
    }

    pub(crate) fn description(&self) -> Option<&Description> {
        self.module.as_deref().map(Component::description)
    }

    /// Whether its last call took long or was stopped. It then runs where it cannot use up others' time.
    pub(crate) fn is_slow(&self) -> bool {
        self.is_slow.load(Ordering::Relaxed)
    }

    pub(crate) fn set_slow(&self, is_slow: bool) {
        self.is_slow.store(is_slow, Ordering::Relaxed);
    }
}

impl fmt::Debug for Guest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guest").field("digest", &self.digest()).finish_non_exhaustive()
    }
}

/// What a policy's or a template's `source` led to.
#[derive(Clone)]
pub enum Code {
    Component(Arc<Component>),
    Inline(Arc<Program>),
    /// For a policy that is a rule.
    None,
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Component(#[from] witgate_sandbox::LoadError),
    #[error("the module is a {found}, not a {wanted}")]
    WrongWorld { found: GuestKind, wanted: GuestKind },
    #[error("the module is written in {0}, for which this version of witgate has no engine")]
    Language(String),
    /// The name, with advice.
    #[error("the library of witgate {version} has no module {0}", version = env!("CARGO_PKG_VERSION"))]
    NotInLibrary(String),
    /// Lines and columns count from 1, and 0 means unknown. `text` is that line of the source.
    #[error("{}", show_source(.file, *.line, *.column, .message, .text))]
    Source { file: String, line: u32, column: u32, message: String, text: String },
    #[error(transparent)]
    Spec(#[from] InvalidSpec),
    #[error("{}", .0.iter().join("; "))]
    Parameters(Vec<InvalidSpec>),
    #[error("only a cluster policy may read data.inventory; use witgate.get or witgate.list")]
    TenantInventory,
    #[error(transparent)]
    Failed(#[from] Failure),
}

impl LoadError {
    /// Whether the same load could succeed later with nothing changed.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Failed(failure) => failure.is_transient(),
            Self::Component(error) => matches!(error, witgate_sandbox::LoadError::Host(_)),
            _ => false,
        }
    }
}

fn show_source(file: &str, line: u32, column: u32, message: &str, text: &str) -> String {
    let place: String = [line, column].iter().take_while(|n| **n > 0).map(|n| format!(":{n}")).collect();
    let mut shown = format!("{file}{place}: {message}");
    if !text.is_empty() && column > 0 {
        // Tabs are kept, so that the caret lines up however wide they are.
        let indent: String = text.chars().take(column as usize - 1).map(|c| if c == '\t' { c } else { ' ' }).collect();
        let _ = write!(shown, "\n  {text}\n  {indent}^");
    }
    shown
}

/// A longer line is not worth showing.
const LONGEST_LINE: usize = 400;
/// Warnings reach statuses and HTTP headers, which a source must not be able to fill.
const MOST_WARNINGS: usize = 8;

impl Evaluator {
    /// Compiles a component in `owner`'s turn, unless one with the same bytes is in use. A source in it is
    /// checked by its engine.
    pub async fn compile(&self, owner: &Owner, bytes: Vec<u8>) -> Result<Arc<Component>, LoadError> {
        let bytes = Arc::new(bytes);
        let effort = if *owner == Owner::Cluster { Effort::Full } else { Effort::Brief };
        let component = match self.compile_with(effort, owner, bytes.clone()).await {
            // What takes long starts again in a queue of its own, where it holds up no tenant's ordinary module.
            Err(LoadError::Component(witgate_sandbox::LoadError::Breach(breach)))
                if effort == Effort::Brief && matches!(breach.limit, Limit::CompileTime | Limit::CompileMemory) =>
            {
                self.compile_with(Effort::Full, owner, bytes).await?
            }
            done => done?,
        };
        if let Some(program) = program_of(&component)? {
            self.check_source(owner, program, "{}", &mut Token::default()).await?;
        }
        Ok(component)
    }

    async fn compile_with(
        &self,
        effort: Effort,
        owner: &Owner,
        bytes: Arc<Vec<u8>>,
    ) -> Result<Arc<Component>, LoadError> {
        let evaluator = self.clone();
        let compile = move || {
            let digest = witgate_sandbox::digest(&bytes);
            if let Some(component) = evaluator.compiled(&digest) {
                return Ok(component);
            }
            let component = Arc::new(evaluator.0.sandbox.load_hashed(&bytes, digest.clone(), effort)?);
            evaluator.0.components.lock().insert(digest, component.clone());
            Ok(component)
        };
        let work = if effort == Effort::Brief { Work::BriefCompilation } else { Work::Compilation };
        self.0.scheduler.run(work, owner, compile).await?
    }

    /// The component with this digest, if one is in use. Knowing a digest is no right to run it: the caller checks that.
    pub fn compiled(&self, digest: &str) -> Option<Arc<Component>> {
        self.0.components.lock().get(digest)
    }

    /// Whether a policy with this code claims keys.
    pub async fn claims_keys(&self, owner: &Owner, code: &Code) -> Result<bool, LoadError> {
        let of_compiled =
            matches!(code, Code::Component(component) if component.source().is_none() && component.has_claims());
        Ok(self.source_of(owner, code).await?.map_or(of_compiled, |checked| checked.claims))
    }

    /// Whether this code is a source that has a patch, whatever its package says.
    pub async fn source_mutates(&self, owner: &Owner, code: &Code) -> Result<bool, LoadError> {
        Ok(self.source_of(owner, code).await?.is_some_and(|checked| checked.mutates))
    }

    /// The likely mistakes in a source, each with its place.
    pub async fn source_warnings(&self, owner: &Owner, code: &Code) -> Result<Vec<String>, LoadError> {
        Ok(self.source_of(owner, code).await?.map(|checked| checked.warnings.clone()).unwrap_or_default())
    }

    async fn source_of(&self, owner: &Owner, code: &Code) -> Result<Option<Arc<CheckedSource>>, LoadError> {
        let program = match code {
            Code::Component(component) => program_of(component)?,
            Code::Inline(program) => Some(program.clone()),
            Code::None => None,
        };
        let Some(program) = program else { return Ok(None) };
        self.check_source(owner, program, "{}", &mut Token::default()).await.map(Some)
    }

    pub(crate) async fn load_guest(
        &self,
        kind: GuestKind,
        id: &Id,
        principal: Principal,
        code: Code,
        parameters: &Value,
    ) -> Result<Arc<Guest>, LoadError> {
        let mut guest = Guest::missing(principal, "it has no code".to_owned());
        guest.parameters = parameters.to_string();
        let program = match code {
            Code::Component(component) => {
                if component.kind() != kind {
                    return Err(LoadError::WrongWorld { found: component.kind(), wanted: kind });
                }
                self.check_parameters(&guest.principal.owner, &component, parameters).await?;
                program_of(guest.module.insert(component))?
            }
            Code::Inline(program) => Some(program),
            Code::None => None,
        };
        if let Some(program) = program {
            let checked = self.check_source(&guest.principal.owner, program, &guest.parameters, &mut guest.token);
            guest.checked = Some(checked.await?);
        }
        guest.meter = Some(self.meter(id));
        Ok(Arc::new(guest))
    }

    async fn check_parameters(&self, owner: &Owner, module: &Component, parameters: &Value) -> Result<(), LoadError> {
        let Some(text) = module.description().parameters_schema.clone() else { return Ok(()) };
        if crate::weight_of(&text) > self.limits().memory.0 {
            let breach = self.limits().breach(Limit::Memory);
            return Err(InvalidSpec::new("spec.source", format!("the module's schema {breach}")).into());
        }
        let parameters = parameters.clone();
        let check = move || {
            let not_json = |error| InvalidSpec::new("spec.source", format!("the module's schema is not JSON: {error}"));
            let checked = schema::check(&serde_json::from_str(&text).map_err(not_json)?, &parameters);
            checked.map_err(|faults| LoadError::Parameters(schema::below("spec.parameters", faults)))
        };
        self.0.scheduler.run(Work::Background, owner, check).await?
    }

    async fn check_source(
        &self,
        owner: &Owner,
        program: Arc<Program>,
        parameters: &str,
        token: &mut Token,
    ) -> Result<Arc<CheckedSource>, LoadError> {
        if program.files.iter().map(|file| file.text.len()).sum::<usize>() > self.limits().source_size.0 {
            return Err(InvalidSpec::new("spec.source", self.limits().breach(Limit::SourceSize).to_string()).into());
        }
        let key = (owner.clone(), digest_of(&program));
        if let Some(checked) = self.0.sources.lock().get(&key) {
            return Ok(checked);
        }
        let file = |file: &SourceFile| File { name: file.name.clone(), text: file.text.clone() };
        let source = Source { files: program.files.iter().map(file).collect(), dialect: program.dialect.clone() };
        let parts = self.0.clone();
        let parameters = parameters.to_owned();
        let first_token = token.clone();
        let check = move || {
            let (owner, digest) = &key;
            let language = program.language;
            let loaded =
                parts.engines.session(owner, Instant::now(), false).check(language, &source, &parameters, &first_token);
            let Analysis { inventory_kinds, looks_up, validates, mutates, claims, warnings } =
                loaded?.map_err(|diagnostic| refusal(&program, diagnostic))?;
            if !inventory_kinds.is_empty() && *owner != Owner::Cluster {
                return Err(LoadError::TenantInventory);
            }
            let warnings = warnings.into_iter().take(MOST_WARNINGS).map(|found| warning(&program, found)).collect();
            let digest = digest.clone();
            let checked = Arc::new(CheckedSource {
                language,
                source,
                digest,
                inventory_kinds,
                looks_up,
                validates,
                mutates,
                claims,
                warnings,
            });
            parts.sources.lock().insert(key, checked.clone());
            Ok(checked)
        };
        let checked = self.0.scheduler.run(Work::Background, owner, check).await??;
        if checked.reads_inventory() {
            // It will run in another instance, so the one that checked it may let it go.
            *token = Token::default();
        }
        Ok(checked)
    }
}

/// The source in a package. It runs as inline source does, and the package's own engine never does.
fn program_of(component: &Component) -> Result<Option<Arc<Program>>, LoadError> {
    let Some(source) = component.source() else { return Ok(None) };
    let language = serde_json::from_value(source.language.as_str().into());
    let language = language.map_err(|_| LoadError::Language(quoted(&source.language)))?;
    let files = source.files.iter().map(|file| SourceFile { name: file.name.clone(), text: file.text.clone() });
    Ok(Some(Arc::new(Program { language, dialect: String::new(), files: files.collect() })))
}

fn digest_of(program: &Program) -> String {
    let files = program.files.iter().flat_map(|file| [file.name.as_str(), &file.text]);
    let mut hasher = Sha256::new();
    for part in [program.language.engine(), &program.dialect].into_iter().chain(files) {
        hasher.update((part.len() as u64).to_le_bytes());
        hasher.update(part);
    }
    format!("sha256:{:x}", hasher.finalize())
}

fn warning(program: &Program, Diagnostic { message, file, line, column }: Diagnostic) -> String {
    show_source(&program.part(&file).0, line, column, &message[..message.floor_char_boundary(LONGEST_LINE)], "")
}

fn refusal(program: &Program, Diagnostic { message, file, line, column }: Diagnostic) -> LoadError {
    let (file, source) = program.part(&file);
    let text = source.as_ref().and_then(|source| source.lines().nth((line as usize).checked_sub(1)?));
    let text = text.filter(|text| text.len() <= LONGEST_LINE).unwrap_or_default().to_owned();
    LoadError::Source { file, line, column, message, text }
}
