import shutil

import pytest

from codegen.emit import REGISTRY, ROOT_SCHEMA, generate
from codegen.reflection import SchemaError


def test_the_committed_registry_is_current(needs_flatc):
    assert REGISTRY.read_text(encoding="utf-8") == generate(), "run `python -m codegen`"


@pytest.fixture
def add_op(needs_flatc, tmp_path):
    """The registry's source, with one more table in the union."""

    def add(fields, annotations='umd_opcode: "extra"'):
        schema = shutil.copytree(ROOT_SCHEMA.parent, tmp_path / "schemas") / ROOT_SCHEMA.name
        text = schema.read_text().replace("KdaAttributes,", "KdaAttributes, Extra,")
        schema.write_text(text.replace("table Node ", f"table Extra ({annotations}) {{ {fields} }}\ntable Node "))
        return generate(schema)

    return add


def test_a_new_op_takes_its_roles_from_annotations_alone(add_op):
    registry = {}
    fields = """zebra: long = null (umd_output_tensor, umd_name: "y"); old: int (deprecated);
                x_tensor_uid: long; limit: float = inf;"""
    exec(add_op(fields, """umd_opcode: "extra", umd_flops: '{"*": [2, "$y.numel"]}'"""), registry)
    op = registry["OPS"]["extra"]
    assert (op.tag, op.inputs, op.flops) == (26, {}, {"*": [2, "$y.numel"]})
    assert [(edge.name, edge.slot, edge.optional) for edge in op.outputs.values()] == [("y", 0, True)]
    assert [(field.slot, field.default) for field in op.attributes.values()] == [(2, 0), (3, float("inf"))]


X = 'umd_input_tensor, umd_name: "x"'


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (f"a: long ({X}, umd_output_tensor);", "Extra.a: has both umd_input_tensor and umd_output_tensor"),
        ('a: long (umd_name: "x");', "Extra.a: has umd_name, but neither"),
        ("a: long (umd_output_tensor);", "Extra.a: has umd_output_tensor, but no umd_name"),
        (f"a: int ({X});", "Extra.a: a tensor uid must be a long"),
        (f"a: [ulong] ({X});", "Extra.a: a tensor uid must be a long"),
        (f'a: long ({X}); b: long (umd_output_tensor, umd_name: "x");', 'Extra.b: repeats the name "x" of a'),
        (f"a: long ({X}); x: int;", 'Extra.x: repeats the name "x"'),
        ('a: long (umd_input_tensor, umd_name: "kernel");', 'Extra.a: the name "kernel" is reserved'),
        ('a: long (umd_input_tensor, umd_name: "x.y");', 'Extra.a: the name "x.y" is not an identifier'),
        ("compute_data_type: DataType;", "Extra.compute_data_type: the name .* is reserved"),
        ("a: [float];", "Extra.a: an attribute must be"),
        ("a: long (umd_imput_tensor);", "umd_imput_tensor"),
    ],
)
def test_bad_fields_are_named(add_op, fields, message):
    with pytest.raises(SchemaError, match=message):
        add_op(fields)


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        ('umd_opcode: "matmul"', 'Extra: repeats the opcode "matmul" of MatmulAttributes'),
        ('umd_opcode: "extra", umd_alias: "sdpa"', 'Extra: repeats the opcode "sdpa"'),
        ('umd_opcode: "any"', 'Extra: the name "any" is reserved'),
        ("umd_json_flat", "Extra: has no umd_opcode"),
        ('umd_opcode: "extra", umd_flops: "2 * n"', "Extra: umd_flops: not JSON"),
        ('umd_opcode: "extra", umd_commutes: "a b"', "Extra: umd_commutes must read"),
    ],
)
def test_bad_tables_are_named(add_op, annotations, message):
    with pytest.raises(SchemaError, match=message):
        add_op("", annotations)
