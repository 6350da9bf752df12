//! A component whose one function returns a constant string.

use wasm_encoder::{
    CanonicalOption, CodeSection, ComponentBuilder, ComponentExportKind, ComponentValType, ConstExpr, DataSection,
    ExportKind, ExportSection, Function, FunctionSection, MemorySection, MemoryType, Module, PrimitiveValType,
    TypeSection, ValType,
};

use super::Error;

pub(crate) const EXPORT: &str = "text";

const PAGE_SIZE: u64 = 64 << 10;
/// The function returns address 0, where the string's address and length are. The string follows them.
const TEXT_ADDRESS: u32 = 8;

pub(crate) fn component(text: &str) -> Result<Vec<u8>, Error> {
    let length = u32::try_from(text.len()).map_err(Error::of)?;
    let memory = [&TEXT_ADDRESS.to_le_bytes()[..], &length.to_le_bytes(), text.as_bytes()].concat();

    let mut builder = ComponentBuilder::default();
    let module = builder.core_module(None, &module(memory));
    let instance = builder.core_instantiate(None, module, []);
    let memory = builder.core_alias_export(None, instance, "memory", ExportKind::Memory);
    let function = builder.core_alias_export(None, instance, EXPORT, ExportKind::Func);
    let (signature, mut encoder) = builder.type_function(None);
    encoder.params::<_, ComponentValType>([]).result(Some(PrimitiveValType::String.into()));
    let lifted = builder.lift_func(None, function, signature, [CanonicalOption::Memory(memory)]);
    builder.export(EXPORT, ComponentExportKind::Func, lifted, None);
    Ok(builder.finish())
}

fn module(memory: Vec<u8>) -> Module {
    let mut types = TypeSection::new();
    types.ty().function([], [ValType::I32]);
    let mut body = Function::new([]);
    body.instructions().i32_const(0).end();
    let minimum = (memory.len() as u64).div_ceil(PAGE_SIZE);
    let pages = MemoryType { minimum, maximum: None, memory64: false, shared: false, page_size_log2: None };

    let mut module = Module::new();
    module
        .section(&types)
        .section(FunctionSection::new().function(0))
        .section(MemorySection::new().memory(pages))
        .section(ExportSection::new().export("memory", ExportKind::Memory, 0).export(EXPORT, ExportKind::Func, 0))
        .section(CodeSection::new().function(&body))
        .section(DataSection::new().active(0, &ConstExpr::i32_const(0), memory));
    module
}
