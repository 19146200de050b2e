//! A module's graphs as lists of nodes. Operators, attributes and types are spelled as in the text
//! form; unlike that, a list keeps each node's origin, and its constants lie beside it as tensors.

use std::collections::HashMap;

use anfora_ir::text::{Parser, Source};
use anfora_ir::{Attr, Builder, Graph, Module, Op, Origin, Scalar, Tensor, Val, Weight, WeightData};
use serde::{Deserialize, Serialize};

use crate::rebuild::{builder_with, callees_first};

#[derive(Serialize, Deserialize)]
pub struct SavedProgram {
    /// Callees come first, and the entry last.
    pub graphs: Vec<GraphRecord>,
    /// For each node of each graph, a position among the table's origins.
    origins: Vec<Vec<usize>>,
}

/// Its values are numbered: the parameters, and then the nodes.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct GraphRecord {
    name: String,
    /// Each one's name and type.
    parameters: Vec<(String, String)>,
    nodes: Vec<NodeRecord>,
    result: usize,
    result_names: Vec<String>,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum NodeRecord {
    /// An operator, its operands, and the attributes that do not have their defaults.
    Apply(String, Vec<usize>, Vec<(String, String)>),
    Constant(usize),
    Literal(String),
    Function(usize),
    Weight(u32),
}

/// What the nodes of a file's programs refer to.
#[derive(Default)]
pub struct NodeTables {
    pub constants: Vec<Tensor>,
    pub origins: Vec<String>,
    pub known_constants: HashMap<Tensor, usize>,
    pub known_origins: HashMap<String, usize>,
}

fn intern<T: Clone + Eq + std::hash::Hash>(
    items: &mut Vec<T>,
    known: &mut HashMap<T, usize>,
    item: T,
) -> usize {
    *known.entry(item).or_insert_with_key(|item| {
        items.push(item.clone());
        items.len() - 1
    })
}

/// An origin starts with its file, whose folder says nothing on another machine.
fn without_folder(origin: &str) -> String {
    // The colon of a drive does not end the file's name.
    let below = origin.split_once(':').filter(|(drive, _)| is_drive(drive)).map_or(origin, |(_, rest)| rest);
    let file = below.split([':', ',']).next().unwrap_or_default();
    below[file.rfind(std::path::is_separator).map_or(0, |at| at + 1)..].into()
}

fn is_drive(name: &str) -> bool {
    cfg!(windows) && name.trim_start_matches(r"\\?\").len() == 1
}

fn item<'i, T>(items: &'i [T], at: usize, what: &str) -> Result<&'i T, String> {
    items.get(at).ok_or_else(|| format!("there is no {what} {at}"))
}

fn parse<T>(
    text: &str,
    read: impl Fn(&Source<'_>, &mut Parser<'_>) -> Result<T, anfora_ir::Error>,
) -> Result<T, String> {
    let source = Source::new(text, text);
    Parser::new(&source).and_then(|mut parser| read(&source, &mut parser)).map_err(|why| why.to_string())
}

pub(crate) fn parse_attribute(text: &str) -> Result<Attr, String> {
    parse(text, |source, parser| anfora_ir::text::attribute(source, &parser.expr()?))
}

impl NodeTables {
    pub fn describe(&mut self, module: &Module) -> SavedProgram {
        let order = callees_first(module);
        let (graphs, origins) = order.iter().map(|&graph| self.describe_graph(module, graph, &order)).unzip();
        SavedProgram { graphs, origins }
    }

    fn describe_graph(
        &mut self,
        module: &Module,
        graph: Graph,
        order: &[Graph],
    ) -> (GraphRecord, Vec<usize>) {
        let mut numbers: HashMap<_, _> = module[graph].parameters.iter().copied().zip(0..).collect();
        let (mut nodes, mut origins) = (Vec::new(), Vec::new());
        for node in module.body(graph) {
            let data = &module[node];
            nodes.push(match &data.op {
                Op::Parameter(_) => continue,
                Op::Constant(op) => NodeRecord::Constant(intern(
                    &mut self.constants,
                    &mut self.known_constants,
                    op.value.clone(),
                )),
                Op::Literal(op) => NodeRecord::Literal(op.value.to_string()),
                Op::Function(op) => {
                    NodeRecord::Function(order.iter().take_while(|&&known| known != op.graph).count())
                }
                Op::WeightRef(op) => NodeRecord::Weight(op.weight.as_u32()),
                op => {
                    let set = op.attributes().into_iter().filter(|(.., is_default)| !is_default);
                    let attributes = set.map(|(name, value, _)| (name.into(), value.to_string())).collect();
                    NodeRecord::Apply(
                        op.name().into(),
                        data.inputs.iter().map(|input| numbers[input]).collect(),
                        attributes,
                    )
                }
            });
            origins.push(intern(
                &mut self.origins,
                &mut self.known_origins,
                without_folder(&data.origin.to_string()),
            ));
            numbers.insert(node, numbers.len());
        }
        let record = GraphRecord {
            name: module[graph].name.clone(),
            parameters: module.parameters(graph).map(|(name, ty)| (name.into(), ty.to_string())).collect(),
            nodes,
            result: module[graph].result.map_or(0, |result| numbers[&result]),
            result_names: module[graph].result_names.clone(),
        };
        (record, origins)
    }

    pub fn build(&self, program: &SavedProgram, weights: &[WeightData]) -> Result<Module, String> {
        let (b, mut graphs) = (builder_with(weights), Vec::new());
        for GraphRecord { name, parameters, .. } in &program.graphs {
            let typed =
                parameters.iter().map(|(name, ty)| Ok((name.as_str(), parse(ty, |_, parser| parser.ty())?)));
            graphs.push(b.declare(name, &typed.collect::<Result<Vec<_>, String>>()?));
        }
        for (at, (record, &graph)) in program.graphs.iter().zip(&graphs).enumerate() {
            let origins = item(&program.origins, at, "list of origins")?;
            b.define(graph, |parameters| {
                let mut values = parameters.to_vec();
                let built = record.nodes.iter().zip(origins).try_for_each(|(node, &origin)| {
                    let origin = Origin::new(item(&self.origins, origin, "origin")?.as_str());
                    values.push(b.with_origin(origin, || self.build_node(&b, node, &values, &graphs))?);
                    b.check().map_err(|why| why.to_string())
                });
                built
                    .and_then(|()| item(&values, record.result, "value").copied())
                    .unwrap_or_else(|why| b.fail(why))
            });
            b.module_mut()[graph].result_names.clone_from(&record.result_names);
        }
        b.module_mut().entry = *graphs.last().ok_or("it has no graph")?;
        b.finish().and_then(|module| module.verify().map(|()| module)).map_err(|why| why.to_string())
    }

    fn build_node<'g>(
        &self,
        b: &'g Builder,
        node: &NodeRecord,
        values: &[Val<'g>],
        graphs: &[Graph],
    ) -> Result<Val<'g>, String> {
        Ok(match node {
            NodeRecord::Constant(at) => b.constant(item(&self.constants, *at, "constant")?.clone()),
            NodeRecord::Literal(text) => {
                let number = text.parse().map(Scalar::Int).or_else(|_| text.parse().map(Scalar::Float));
                b.literal(number.map_err(|_| format!("`{text}` is not a number"))?)
            }
            NodeRecord::Function(at) => b.function(*item(graphs, *at, "graph")?),
            NodeRecord::Weight(at) if *at as usize >= b.module().weights.len() => {
                return Err(format!("there is no weight {at}"));
            }
            NodeRecord::Weight(at) => b.weight(Weight::from_u32(*at)),
            NodeRecord::Apply(name, operands, attributes) => {
                let attributes =
                    attributes.iter().map(|(name, value)| Ok((name.as_str(), parse_attribute(value)?)));
                let op = Op::from_name(name, &attributes.collect::<Result<Vec<_>, String>>()?)?;
                let operands = operands.iter().map(|&at| item(values, at, "value").copied());
                b.apply_exact(op, &operands.collect::<Result<Vec<_>, _>>()?)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    const TEXT: &str = r#"
        weight `odd name`: f32[3, 3] = 0;
        frozen count: i64 = 0;
        fn scaled(x, by = 2, rest...) { x * by }
        fn halve(x: f32[n, 3]) { if(sum(x) < 1e-3, fn() { x }, fn() { halve(x / 2) }) }
        fn main(x: f32[n, 3], ids: i64[2 * n + 1]) -> (y, z) {
          assign(count, count + 1);
          (h, all) = scan(fn(h, row) { (tanh(h + row), h) }, f32[3]{0, -inf, nan}, x @ `odd name`, carried=1);
          slope = grad(fn(x) { sum(scaled(x, by=0.1)) })(x);
          (halve(all) + slope, reshape(dropout(x, count, ratio=0.1), shape=[3 * n]))
        }"#;

    #[test]
    fn a_module_comes_back_as_it_was() {
        let exports =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/mindspore").read_dir().unwrap();
        let exports = exports
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.extension() == Some("mindir".as_ref()));
        let modules = exports.filter_map(|path| crate::files::read_module(&path).ok());
        let modules: Vec<_> = modules.chain([anfora_ir::text::parse("text", TEXT).unwrap()]).collect();
        assert!(modules.len() > 5);
        for module in modules {
            let mut table = NodeTables::default();
            let json = serde_json::to_string(&table.describe(&module)).unwrap();
            let back = table
                .build(&serde_json::from_str(&json).unwrap(), module.weights.values().as_slice())
                .unwrap();
            assert_eq!(back.outline().to_string(), module.outline().to_string());
            assert_eq!(serde_json::to_string(&table.describe(&back)).unwrap(), json);
        }
    }

    #[test]
    fn an_origin_keeps_no_folder() {
        let relative = Path::new("ann").join("m.anf");
        let whole = std::env::temp_dir().canonicalize().unwrap().join(&relative);
        for path in [std::path::absolute(&relative).unwrap(), relative, whole, "m.anf".into()] {
            for place in [":3:8", ", node `/fc/Gemm` (Gemm)"] {
                assert_eq!(without_folder(&format!("{}{place}", path.display())), format!("m.anf{place}"));
            }
        }
    }

    #[test]
    fn numbers_that_point_nowhere_are_errors() {
        let module =
            anfora_ir::text::parse("text", "weight w: f32[4] = 0;  fn main(x: f32[4]) { x * w + 1 }")
                .unwrap();
        let mut table = NodeTables::default();
        let json = serde_json::to_string(&table.describe(&module)).unwrap();
        let digits: Vec<_> = json.match_indices(|c: char| c.is_ascii_digit()).map(|(at, _)| at).collect();
        assert!(digits.len() > 10);
        for at in digits {
            let program = serde_json::from_str(&format!("{}99{}", &json[..at], &json[at + 1..])).unwrap();
            assert!(table.build(&program, module.weights.values().as_slice()).is_err(), "{}", &json[..=at]);
        }
    }
}
