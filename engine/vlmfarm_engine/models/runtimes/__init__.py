"""Running a folder of OpenVINO graphs: stateful, paged, or in OpenVINO GenAI."""
