//! Kubernetes's functions: the `cel` crate's extensions, and those that Kubernetes adds.
//!
//! The crate `kube-cel` (0.5) has most of them, but only for the `cel` crate's interpreter, which this engine does not
//! use. It also reads URLs as a browser does and patterns in Rust's syntax, not as Go does, and compiles a pattern
//! again for each call.

/// Declares overloads from closures. The first argument of a `method` is its receiver.
macro_rules! overloads {
    ($environment:ident; $($style:ident $name:expr => |$($argument:ident: $type:ty),*| $body:expr;)*) => {$({
        let function: cel::common::functions::Function = |_arguments| {
            let mut _rest = _arguments.iter();
            $(let $argument = _rest.next().and_then(|value| value.downcast_ref::<$type>())
                .ok_or(cel::ExecutionError::MissingArgumentOrTarget)?;)*
            $crate::library::finish($name, || $crate::library::Output::into_value($body))
        };
        let types = vec![$(<$type as cel::common::value::Val>::cel_type().to_owned()),*];
        $crate::library::$style($environment, $name, types, function)?;
    })*};
}

/// Makes a type that is `Clone`, `Debug` and `PartialEq` an opaque CEL value.
macro_rules! opaque {
    ($type:ty, $name:literal) => {
        const _: () = {
            use cel::common::{
                types::{Kind, Type},
                value::{StaticVal, Val},
            };

            static TYPE: Type = Type::simple_type(Kind::Opaque, $name);

            impl StaticVal for $type {}

            impl Val for $type {
                fn get_type(&self) -> &Type {
                    &TYPE
                }

                fn cel_type() -> &'static Type {
                    &TYPE
                }

                fn equals(&self, other: &dyn Val) -> bool {
                    other.downcast_ref::<Self>() == Some(self)
                }

                fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
                    Box::new(self.clone())
                }

                fn as_any(&self) -> Option<&dyn std::any::Any> {
                    Some(self)
                }
            }

            impl<'v> $crate::library::Output<'v> for $type {
                fn into_value(self) -> $crate::library::OverloadResult<'v> {
                    Ok(Box::new(self))
                }
            }
        };
    };
}

/// Declares the three comparisons of an opaque type that is `Ord`.
macro_rules! comparisons {
    ($environment:ident, $type:ty) => {
        overloads! { $environment;
            method "isLessThan" => |left: $type, right: $type| left < right;
            method "isGreaterThan" => |left: $type, right: $type| left > right;
            method "compareTo" => |left: $type, right: $type| left.cmp(right) as i64;
        }
    };
}

pub(crate) mod answers;
pub(crate) mod authorizer;
mod format;
pub(crate) mod images;
mod lists;
mod named_formats;
pub(crate) mod quantity;
mod regex;
mod semver;
mod shortcuts;
mod strings;
pub(crate) mod time;
mod url;

use std::sync::LazyLock;

use cel::{
    DeclarationError, Env, ExecutionError,
    common::{
        decls::FunctionDecl,
        functions::Function,
        types::{CelBool, CelDouble, CelInt, CelOptional, CelString, Kind, Type},
        value::{CowVal, Val},
    },
    extensions,
};

pub(crate) use shortcuts::{Shortcut, shortcut};

use crate::{fault::describe, value};

type Declared = Result<(), DeclarationError>;

pub(crate) fn environment() -> &'static Env {
    static ENVIRONMENT: LazyLock<Env> = LazyLock::new(|| declare_all().expect("no two overloads overlap"));
    &ENVIRONMENT
}

/// A function's overloads. Those declared here as `@NAME`, which no expression can spell, go before the `cel` crate's.
#[derive(Clone, Copy)]
pub(crate) struct Overloads {
    first: &'static FunctionDecl,
    second: Option<&'static FunctionDecl>,
}

impl Overloads {
    pub(crate) fn named(name: &str) -> Option<Self> {
        let environment =
            authorizer::environment_of(name).or_else(|| images::environment_of(name)).unwrap_or_else(environment);
        let replacing = environment.function(&format!("@{name}"));
        let plain = environment.function(name);
        Some(Self { first: replacing.or(plain)?, second: replacing.and(plain) })
    }

    pub(crate) fn name(self) -> &'static str {
        self.first.name.trim_start_matches('@')
    }

    /// The form of `sum` for items of this kind, whose zero it gives for an empty list.
    pub(crate) fn sum_of(kind: Kind) -> Option<Self> {
        Self::named(&format!("sum of {kind:?}"))
    }

    /// `count` includes a method's receiver.
    pub(crate) fn takes(self, is_method: bool, count: usize) -> bool {
        let mut all = self.first.overloads().chain(self.second.into_iter().flat_map(FunctionDecl::overloads));
        all.any(|one| one.is_member_function() == is_method && one.arg_types().len() == count)
    }

    pub(crate) fn find(self, is_method: bool, arguments: &[CowVal<'_, '_>]) -> Option<Function> {
        self.first.find_overload(is_method, arguments).or_else(|| self.second?.find_overload(is_method, arguments))
    }
}

fn declare_all() -> Result<Env, DeclarationError> {
    let mut environment = Env::stdlib();
    let libraries: [fn(&mut Env) -> Declared; 13] = [
        extensions::strings,
        extensions::lists,
        extensions::sets,
        extensions::network,
        format::declare,
        lists::declare,
        named_formats::declare,
        quantity::declare,
        regex::declare,
        semver::declare,
        strings::declare,
        time::declare,
        url::declare,
    ];
    libraries.into_iter().try_for_each(|declare| declare(&mut environment))?;
    Ok(environment)
}

/// Refuses a call that its string literals alone make fail, as Kubernetes does. The receiver comes first.
pub(crate) fn check_literals(name: &str, literals: &[Option<&str>]) -> Result<(), String> {
    match (name, literals) {
        ("matches" | "find" | "findAll", [_, Some(pattern), ..]) => regex::compile(pattern).map(drop),
        ("format", [Some(template), ..]) => format::check(template),
        ("duration" | "timestamp", [Some(text)]) => {
            let arguments = vec![CowVal::owned(CelString::from(*text))];
            let outcome = Overloads::named(name).and_then(|overloads| overloads.find(false, &arguments));
            let outcome = outcome.map(|convert| convert(arguments).map(drop));
            outcome.unwrap_or(Ok(())).map_err(|error| format!("invalid {name}: {}", describe(&error)))
        }
        _ => Ok(()),
    }
}

fn function(environment: &mut Env, name: &str, types: Vec<Type>, function: Function) -> Declared {
    environment.add_overload(name, &overload_id(name, &types), types, function)
}

fn method(environment: &mut Env, name: &str, mut types: Vec<Type>, function: Function) -> Declared {
    let id = format!(".{}", overload_id(name, &types));
    let receiver = types.remove(0);
    environment.add_member_overload(name, &id, receiver, types, function)
}

fn overload_id(name: &str, types: &[Type]) -> String {
    format!("{name}({})", types.iter().map(Type::name).collect::<Vec<_>>().join(","))
}

type OverloadResult<'v> = Result<Box<dyn Val + 'v>, String>;

/// Runs an overload's body, which may use `?` on text.
fn finish<'b, 'v>(name: &str, body: impl FnOnce() -> OverloadResult<'v>) -> Result<CowVal<'b, 'v>, ExecutionError> {
    body().map(CowVal::Owned).map_err(|cause| ExecutionError::function_error(name, cause))
}

/// What an overload's body may give.
trait Output<'v> {
    fn into_value(self) -> OverloadResult<'v>;
}

macro_rules! outputs {
    ($($type:ty => $convert:expr,)*) => {$(
        impl<'v> Output<'v> for $type {
            fn into_value(self) -> OverloadResult<'v> {
                Ok($convert(self))
            }
        }
    )*};
}

outputs! {
    bool => |value| Box::new(CelBool::from(value)),
    i64 => |value| Box::new(CelInt::from(value)),
    f64 => |value| Box::new(CelDouble::from(value)),
    &str => value::string,
    String => value::string,
    Vec<String> => |items: Self| value::list(items.into_iter().map(value::string)),
    Box<dyn Val + 'v> => |value| value,
}

impl<'v, T: Output<'v>> Output<'v> for Option<T> {
    fn into_value(self) -> OverloadResult<'v> {
        Ok(Box::new(CelOptional::from(self.map(T::into_value).transpose()?)))
    }
}
